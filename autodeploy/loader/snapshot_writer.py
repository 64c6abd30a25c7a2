"""Stores the snapshot of a verified model, from which `snapshot_entry.py` starts it again."""

import json
import logging
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from autodeploy import platforms
from autodeploy.backends.cpu import select
from autodeploy.backends.cpu.program import CpuProgram
from autodeploy.backends.cpu.take_snapshot import can_take_snapshot, take_snapshot
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.report import Note
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.errors import describe
from autodeploy.factories import ModelFactory
from autodeploy.inputs.tokenizer_facts import tokenizer_facts
from autodeploy.loader import graph_mode
from autodeploy.loader.compile_cache import CompileCacheEntry, manifest_of
from autodeploy.loader.packed_entry import MAX_CACHE_SHARE, packed_key
from autodeploy.loader.snapshot_entry import (
    RECORD,
    RECORD_FILE,
    TOKENIZER_FILE,
    SnapshotEntry,
    SnapshotRecord,
    probe_checksum,
)
from autodeploy.store import hub
from autodeploy.store.folder import Folder
from autodeploy.store.packed_weights import DATA_FILE, write_packed
from autodeploy.utils.files import stamp

logger = logging.getLogger(__name__)


@contextmanager
def recording_notes() -> Iterator[list[Note]]:
    """Yields a list that gets what this thread logs about the options and the kernels, for a snapshot to repeat."""
    notes = []
    thread = threading.get_ident()

    def record(entry: logging.LogRecord) -> bool:
        if entry.thread == thread and entry.levelno >= logging.INFO:
            notes.append(Note(entry.levelno, entry.getMessage()))
        return True

    with ExitStack() as undo:
        for module in (platforms.base, platforms.cpu, select, graph_mode):
            module.logger.addFilter(record)
            undo.callback(module.logger.removeFilter, record)
        yield notes


def store_snapshot(
    entry: SnapshotEntry, args: LlmArgs, loaded_model: LoadedModel, tokenizer: Any, notes: list[Note]
) -> None:
    """Stores a snapshot, if the model can have one and has none yet. Call it before the engine uses the program."""
    if not entry.key or (entry.cache.has(entry.key) and not entry.is_outdated):
        return
    try:
        _store(entry, args, loaded_model, tokenizer, notes)
    except Exception as error:  # No failure of the cache stops a start.
        logger.warning("No snapshot of %r is taken, so later starts are slower (%s).", args.model, describe(error))


def _store(entry: SnapshotEntry, args: LlmArgs, loaded_model: LoadedModel, tokenizer: Any, notes: list[Note]) -> None:
    assert entry.key
    program = loaded_model.program
    source = loaded_model.source
    assert source
    if not (isinstance(program, CpuProgram) and can_take_snapshot(program) and _only_generates_text(loaded_model)):
        return
    if program.weight_bytes > MAX_CACHE_SHARE * entry.cache.max_bytes:  # It could evict the matrices that it needs.
        return
    factory = source.factory
    matrices_key = packed_key(args, factory, program.library)
    if not (matrices_key and entry.cache.has(matrices_key)):
        return
    code = _code_stamps(args, factory, is_graph_stored=source.stored is not None)
    facts = None if tokenizer is None else tokenizer_facts(tokenizer)
    if code is None or (tokenizer is not None and not facts):
        return
    snapshot, constants = take_snapshot(program)
    num_bytes = sum(constant.nbytes for constant in constants.values())

    config = loaded_model.config
    record = SnapshotRecord(
        program=snapshot,
        kernels=program.kernels,
        packed_key=matrices_key,
        packed_checksum=0,  # It is known once those have been written.
        code=code,
        stamps={str(path): stamp(path) for path in hub.nested_weight_files(Path(factory.model))},
        probe_checksum=probe_checksum(program, config, loaded_model.vocab_size, loaded_model.position_axes),
        available_bytes=entry.available_bytes,
        notes=notes,
        config=config,
        report=deepcopy(loaded_model.report),
        budget=loaded_model.budget,
        num_blocks=loaded_model.num_blocks,
        wanted_seq_len=loaded_model.wanted_seq_len,
        state_bytes=sum(state.nbytes for state in program.states),
        vocab_size=loaded_model.vocab_size,
        num_logits=loaded_model.num_logits,
        hidden_size=loaded_model.hidden_size,
        position_axes=loaded_model.position_axes,
        long_context_rope=loaded_model.long_context_rope,
        is_recurrent=loaded_model.is_recurrent,
        window=loaded_model.window,
        text_only_reason=str(loaded_model.multimodal.unsupported_reason),
        draft_costs=loaded_model.draft_costs,
        tokenizer=facts,
        eos_token_ids=factory.get_eos_token_ids(),
        generation_config=factory.get_generation_config(),
    )
    tokenizer_json = tokenizer.backend_tokenizer.to_str() if facts else None

    def write(folder: Path) -> None:
        folder.chmod(folder.stat().st_mode & ~(stat.S_IWGRP | stat.S_IWOTH))
        packed = Folder(entry.cache.path / matrices_key)
        complete = replace(record, packed_checksum=packed.files[DATA_FILE].crc32)
        (folder / RECORD_FILE).write_text(json.dumps(RECORD.dump_python(complete)))
        write_packed(folder, constants)
        if tokenizer_json:
            (folder / TOKENIZER_FILE).write_text(tokenizer_json, encoding="utf-8")

    manifest = manifest_of(source, loaded_model.report) | {"snapshot_for": program.kernels}
    entry.cache.add_soon(entry.key, manifest, write, num_bytes)


def _only_generates_text(loaded_model: LoadedModel) -> bool:
    """Whether the model needs nothing that a snapshot lacks: a vision encoder, pooling, or a batch fitted to memory."""
    assert loaded_model.source
    if loaded_model.source.exported.has_vision or loaded_model.pooling or loaded_model.is_two_way:
        return False
    return not (loaded_model.is_recurrent and loaded_model.notes)


def _code_stamps(args: LlmArgs, factory: ModelFactory, is_graph_stored: bool) -> dict[str, Any] | None:
    """Returns the stamps of the model's code, or None if its graph could not be cached. An artifact needs no code."""
    if factory.is_artifact:
        return {}
    if not is_graph_stored:
        return None
    return CompileCacheEntry(args, factory).code_stamps()

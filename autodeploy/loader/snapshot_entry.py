"""A model's third entry in the compile cache: a snapshot of the whole deployment on a CPU, for one set of options.

A start from it imports neither PyTorch nor transformers, so this module must not either. `snapshot_writer.py` makes it.
"""

import logging
import os
import socket
import stat
import sys
import time
import zlib
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy
from pydantic import TypeAdapter
from tokenizers import Tokenizer

from autodeploy.backends.cpu.library import KERNELS_VARIABLE, usable_libraries
from autodeploy.backends.cpu.snapshot import ProgramSnapshot, SnapshotProgram
from autodeploy.backends.program import Program
from autodeploy.config.engine_config import EngineConfig
from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.long_context_rope import LongContextRope
from autodeploy.core.report import Note, Report
from autodeploy.core.step_costs import StepCosts
from autodeploy.core.step_input import StepInput
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.multimodal.support import MultimodalSupport
from autodeploy.engine.scheduler import Budget
from autodeploy.errors import CheckpointError, NotEnoughMemoryError, OptionError
from autodeploy.inputs.cached_tokenizer import CachedTokenizer, TokenizerFacts
from autodeploy.loader import sizing
from autodeploy.loader.code_stamps import has_code_changed, source_files
from autodeploy.store import gguf_files
from autodeploy.store.cache import CompileCache, key_of
from autodeploy.store.folder import Folder
from autodeploy.store.packed_weights import DATA_FILE, map_packed
from autodeploy.utils import resources
from autodeploy.utils.files import stamp

logger = logging.getLogger(__name__)

RECORD_FILE = "snapshot.json"
TOKENIZER_FILE = "tokenizer.json"
_LIBRARIES = ("torch", "transformers", "tokenizers", "jinja2")
# Through these a program can register a factory or a pass of its own, which no key covers.
_EXTENSIBLE_MODULES = ("autodeploy.factories", "autodeploy.graph")
_PROBE_TOKENS = 4
_MAX_UNUSED_MEMORY = 1.25  # With so many times the memory that limited its KV cache, a snapshot is taken again.


@dataclass(frozen=True)
class SnapshotRecord:
    """The content of snapshot.json. Most of the fields are those of `LoadedModel`."""

    program: ProgramSnapshot
    kernels: str
    packed_key: str  # Of the entry that holds the matrices.
    packed_checksum: int
    code: dict[str, Any]  # What `stamp_code` gave for the model.
    stamps: dict[str, list[int] | None]  # Of the weight files in subfolders, which the key does not cover.
    probe_checksum: int
    available_bytes: int  # The free memory before the model was loaded.
    notes: list[Note]  # What that start has logged about the options and the kernels.

    config: EngineConfig
    report: Report
    budget: Budget
    num_blocks: int
    wanted_seq_len: int
    state_bytes: int
    vocab_size: int
    num_logits: int
    hidden_size: int | None
    position_axes: int
    long_context_rope: LongContextRope | None
    is_recurrent: bool
    window: int | None
    text_only_reason: str
    draft_costs: StepCosts | None

    tokenizer: TokenizerFacts | None  # None with `skip_tokenizer_init`.
    eos_token_ids: list[int]
    generation_config: dict[str, Any] | None


RECORD = TypeAdapter(SnapshotRecord)


class RestoredModel(NamedTuple):
    """All that an `LLM` needs."""

    loaded_model: LoadedModel
    tokenizer: Any
    eos_token_ids: list[int]
    generation_config: dict[str, Any] | None


class SnapshotEntry:
    """The place in the compile cache for the snapshot of one model with one set of options.

    Attributes:
        key: None if there can be no snapshot.
        is_outdated: Whether `restore` has found a snapshot that a new one should replace.
        available_bytes: The memory that is free before the model is loaded or restored.
    """

    def __init__(self, args: LlmArgs) -> None:
        self._args = args
        self.cache = CompileCache(args.cache_dir, args.cache_max_gb * 1e9)
        self.key: str | None = None
        self.is_outdated = False
        self.available_bytes = resources.available_memory()
        if args.gpu_memory_utilization:
            allowed_bytes = int(args.gpu_memory_utilization * resources.total_memory())
            self.available_bytes = min(self.available_bytes, allowed_bytes)
        self._is_gguf = args.model_factory == "auto" and gguf_files.is_gguf(args.model)
        self._is_on_hub = not self._is_gguf and not Path(args.model).expanduser().is_dir()
        self._checkpoint: Path | None = None  # Its folder, or its GGUF file.
        self._files: dict[str, Any] = {}
        self.find_key()

    def find_key(self) -> None:
        """Sets `key`, if the model's weights are here. Call it again once they have been downloaded."""
        if self.key:
            return
        if self._is_gguf:
            self._checkpoint = _fetched_gguf(self._args)
        elif self._is_on_hub:
            self._checkpoint = _fetched_folder(self._args)
        else:
            self._checkpoint = Path(self._args.model).expanduser().resolve()
        if self._checkpoint:
            self._files = _file_stamps(self._checkpoint)
            self.key = _snapshot_key(self._args, self._files)

    def restore(self) -> RestoredModel | None:
        """Returns the model, if a snapshot of it still holds and gives the logits that it gave when it was verified."""
        if not self.key or any(name in sys.modules for name in _EXTENSIBLE_MODULES):
            return None
        try:
            folder = self.cache.open(self.key)
            if not folder:
                return None
            with folder.reading(RECORD_FILE):
                _check_owner(folder.path)
                restored = self._restore(folder, RECORD.validate_python(folder.json(RECORD_FILE)))
        except CheckpointError:
            logger.warning("The cached snapshot of %r is of no use, and is taken again.", self._args.model)
            logger.debug("The snapshot failed.", exc_info=True)
            restored = None
        self.is_outdated = restored is None
        return restored

    def pinned_args(self) -> LlmArgs:
        """Returns options that open the very files that the snapshot was taken of.

        Raises:
            CheckpointError: They have changed.
        """
        assert self._checkpoint
        if self._is_on_hub:
            return self._args.model_copy(update={"revision": self._checkpoint.name})  # That is the commit.
        if _file_stamps(self._checkpoint) != self._files:
            raise CheckpointError(f"{self._args.model!r} has changed since it was loaded. Load it again.")
        return self._args.model_copy(update={"model": str(self._checkpoint), "revision": None})

    def _load_tokenizer(self) -> Any:
        factory = self.pinned_args().create_factory()
        return factory.init_tokenizer()

    def _restore(self, folder: Folder, record: SnapshotRecord) -> RestoredModel | None:
        start_time = time.perf_counter()
        packed = self.cache.open(record.packed_key)
        if not packed or packed.files[DATA_FILE].crc32 != record.packed_checksum:
            return None
        if has_code_changed(record.code) or any(stamp(path) != old for path, old in record.stamps.items()):
            return None
        sizes = self._fit_cache(record)
        if not sizes:
            return None
        num_blocks, max_seq_len, notes = sizes

        matrices = map_packed(packed) | map_packed(folder)
        program = SnapshotProgram(record.program, matrices, usable_libraries()[record.kernels], num_blocks)
        if probe_checksum(program, record.config, record.vocab_size, record.position_axes) != record.probe_checksum:
            raise CheckpointError("The logits are not those of the verified model.")
        tokenizer = None
        if record.tokenizer:
            backend = Tokenizer.from_file(str(folder.checked(TOKENIZER_FILE)))
            tokenizer = CachedTokenizer(backend, record.tokenizer, self._load_tokenizer)

        config = replace(record.config, max_seq_len=max_seq_len, max_input_len=self._args.max_input_len or max_seq_len)
        loaded_model = LoadedModel(
            config=config,
            program=program,
            source=None,
            report=_report_of(record, config, num_blocks, time.perf_counter() - start_time),
            notes=tuple(notes),
            budget=record.budget,
            num_blocks=num_blocks,
            wanted_seq_len=record.wanted_seq_len,
            vocab_size=record.vocab_size,
            num_logits=record.num_logits,
            hidden_size=record.hidden_size,
            position_axes=record.position_axes,
            long_context_rope=record.long_context_rope,
            is_two_way=False,
            is_recurrent=record.is_recurrent,
            window=record.window,
            multimodal=MultimodalSupport(record.text_only_reason),
            draft_costs=record.draft_costs,
        )
        for note in (*record.notes, *notes):
            logger.log(note.level, note.text)
        return RestoredModel(loaded_model, tokenizer, record.eos_token_ids, record.generation_config)

    def _fit_cache(self, record: SnapshotRecord) -> tuple[int, int, list[Note]] | None:
        """Returns the blocks of the KV cache and `max_seq_len`, for the memory that is free now, with any notes.

        It is None if the snapshot does not suit that memory. Its tables hold only the positions that fitted then.
        """
        config = record.config
        block_size = config.cache.block_size
        taken_bytes = record.program.weight_bytes + record.state_bytes
        free_bytes = self.available_bytes - taken_bytes
        token_bytes = record.program.block_bytes // block_size
        try:
            affordable = sizing.count_kv_blocks(
                config.cache, config.max_batch_size, record.wanted_seq_len, token_bytes, free_bytes
            )
            num_blocks = min(affordable, record.num_blocks)
            longest_sequence = record.program.limits.longest_sequence(num_blocks)
            max_seq_len, notes = sizing.fit_seq_len(self._args, record.wanted_seq_len, longest_sequence)
        except (NotEnoughMemoryError, OptionError):
            return None
        has_more_memory = free_bytes > _MAX_UNUSED_MEMORY * (record.available_bytes - taken_bytes)
        if has_more_memory and affordable > record.num_blocks:
            return None
        return num_blocks, max_seq_len, notes


def probe_checksum(program: Program, config: EngineConfig, vocab_size: int, position_axes: int) -> int:
    """Runs a few tokens, and returns a checksum of their logits. The CPU kernels give the same bits every time."""
    length = min(_PROBE_TOKENS, config.max_seq_len)
    token_ids = [(vocab_size // 3 + 101 * position) % vocab_size for position in range(length)]
    step = StepInput(config.cache.block_size)
    step.add(token_ids, 0, [0], 1, position_axes)
    return zlib.crc32(numpy.asarray(program.forward(step)).tobytes())


def _report_of(record: SnapshotRecord, config: EngineConfig, num_blocks: int, seconds: float) -> Report:
    """Returns the report of the start that took the snapshot, with what is different in this one."""
    report = record.report
    if report.origin == "capture":
        report.origin = "cache"
    report.seconds = {"snapshot": seconds}
    report.max_seq_len = config.max_seq_len
    report.kv_cache_tokens = num_blocks * config.cache.block_size
    report.memory["kv_cache"] = num_blocks * record.program.block_bytes
    report.ranks = [replace(rank, host=socket.gethostname(), pid=os.getpid()) for rank in report.ranks]
    return report


def _check_owner(path: Path) -> None:
    """Raises unless only this user can have written the folder. The kernels check no pointer in an instruction."""
    status = path.stat()
    if status.st_uid != os.getuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("another user may have written it")


def _file_stamps(checkpoint: Path) -> dict[str, Any]:
    paths = [*checkpoint.glob("*"), *checkpoint.glob("additional_chat_templates/*")]
    if checkpoint.is_file():
        paths = gguf_files.parts_of(checkpoint)
    return {str(path): stamp(path) for path in paths if path.is_file()}


def _snapshot_key(args: LlmArgs, files: dict[str, Any]) -> str | None:
    """Returns a hash of the options, the model's files, the code and the machine, as `key_of` does."""
    inputs = {
        "options": args.model_dump(exclude_unset=True),
        "files": files,
        "code": [stamp(path) for path in source_files()],
        "libraries": [stamp(spec.origin) for spec in map(find_spec, _LIBRARIES) if spec and spec.origin],
        "kernels": {name: stamp(library.path) for name, library in usable_libraries().items()},
        "wanted_kernels": os.environ.get(KERNELS_VARIABLE),
        "log_level": logger.getEffectiveLevel(),  # It decides which notes are recorded.
        "user": os.getuid(),
        "threads": args.num_threads or resources.usable_threads(),
    }
    return key_of(inputs)


def _fetched_gguf(args: LlmArgs) -> Path | None:
    """Returns the model's GGUF file, if all its parts are here."""
    try:
        return gguf_files.fetch(args.model, args.revision, download=False)[0]
    except (CheckpointError, OptionError):  # Loading the model downloads it, or reports that.
        return None


def _fetched_folder(args: LlmArgs) -> Path | None:
    """Returns the folder of a Hub name, if it has its weights. As at any start, the Hub is asked for the commit."""
    from autodeploy.store import hub  # It takes a good part of such a start to import.

    if hub.needs_download(args.model, args.revision):
        return None
    try:
        return hub.fetch(args.model, args.revision, weights=False, code=False)
    except (CheckpointError, OptionError):  # Loading the model reports that.
        return None

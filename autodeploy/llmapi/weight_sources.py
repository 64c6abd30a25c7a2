"""Finds the weights of a running LLM. A snapshot holds no graph and names no weight, so its model is opened again."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING

from autodeploy.config.llm_args import LlmArgs
from autodeploy.executor import startup

if TYPE_CHECKING:
    from autodeploy.factories.weight_source import WeightSource
    from autodeploy.loader.snapshot_entry import SnapshotEntry
    from autodeploy.loader.weight_catalog import WeightCatalog

_SHORT_SEQ_LEN = 512


def load_source(snapshot: SnapshotEntry, max_seq_len: int) -> WeightSource:
    """Loads the model of a snapshot once more, in as little memory as it can, and returns its weights."""
    least_memory = {"max_seq_len": min(max_seq_len, _SHORT_SEQ_LEN), "max_batch_size": 1}
    args = snapshot.pinned_args().model_copy(update=least_memory)
    with closing(startup.start_ranks(args, None)) as cluster:
        source = startup.load(cluster).loaded_model.source
    assert source
    return source


def open_catalog(
    args: LlmArgs, source: WeightSource | None, snapshot: SnapshotEntry | None, max_seq_len: int, takes_images: bool
) -> WeightCatalog:
    """Describes the weights of a model that has either a source or a snapshot."""
    from autodeploy.loader.weight_catalog import WeightCatalog, open_cached_source  # It imports PyTorch.

    if snapshot:
        source = open_cached_source(snapshot.pinned_args()) or load_source(snapshot, max_seq_len)
    assert source
    return WeightCatalog(args, source, takes_images)

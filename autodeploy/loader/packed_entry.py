"""A model's second entry in the compile cache: its matrices as the CPU kernels read them, for later starts to map."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from autodeploy.config.llm_args import LlmArgs
from autodeploy.core.packed_matrix import PackedMatrix
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.errors import CheckpointError
from autodeploy.factories import ModelFactory
from autodeploy.factories.draft_head import DraftHeadFactory
from autodeploy.factories.model_source import ModelSource
from autodeploy.loader.compile_cache import cache_key, manifest_of
from autodeploy.platforms import Platform
from autodeploy.store.cache import CompileCache
from autodeploy.store.packed_weights import map_packed, write_packed
from autodeploy.utils.dtypes import dtype_name
from autodeploy.utils.files import stamp

if TYPE_CHECKING:
    from autodeploy.backends.cpu.library import Library

logger = logging.getLogger(__name__)

MIN_WEIGHTS = 20_000_000  # Fewer are packed in a moment.
MAX_CACHE_SHARE = 0.9  # The rest is for the graph.


def packed_key(args: LlmArgs, factory: ModelFactory, library: "Library") -> str | None:
    """Returns the key of the entry, or None if the model cannot be cached."""
    return cache_key(args, factory, kernels=[library.name, stamp(library.path)])


class PackedEntry:
    """Opens the entry for one model on one build of the kernels. Without `may_read`, it is only written.

    Attributes:
        applies: Whether the model is one whose packed matrices are cached, if the cache has room.
        matrices: Those that an earlier start has stored. It is empty if there are none.
        quantization_error: What that start has measured, if it had the same type of KV cache.
    """

    def __init__(self, args: LlmArgs, source: ModelSource, platform: Platform, tp_size: int, may_read: bool) -> None:
        library = platform.library
        is_large = source.exported.num_weights >= MIN_WEIGHTS
        is_head = isinstance(source.factory, DraftHeadFactory)  # Its largest matrices may be its target's.
        self.applies = bool(library) and tp_size == 1 and is_large and not is_head
        self.matrices: Mapping[str, PackedMatrix] = {}
        self.quantization_error: dict[str, float] | None = None
        self._model = args.model
        self._cache = CompileCache(args.cache_dir, args.cache_max_gb * 1e9)
        self._cache_dtype = dtype_name(platform.cache_dtype)
        self._key = None
        if library and self.applies:
            self._key = packed_key(args, source.factory, library)
        if self._key and may_read and source.exported.graph:  # A new export may quantize differently.
            try:
                self._open(self._key)
            except CheckpointError as error:
                self.discard(error)

    def _open(self, key: str) -> None:
        folder = self._cache.open(key)
        if not folder:
            return
        self.matrices = map_packed(folder)
        if folder.manifest.get("kv_cache_dtype") == self._cache_dtype:
            self.quantization_error = folder.manifest["verification"]["quantization_error"]

    def discard(self, cause: Exception) -> None:
        """Removes a bad entry, with a warning."""
        assert self._key
        logger.warning("The cached weights of %r are of no use, and are packed again.", self._model)
        logger.debug("The cached weights failed.", exc_info=cause)
        self._cache.discard(self._key)

    def store(self, loaded_model: LoadedModel) -> None:
        """Stores the matrices of a verified model, unless they came from here or would crowd out all else."""
        matrices = loaded_model.program.packed_matrices
        if not self._key or not matrices or self.matrices:
            return
        num_bytes = sum(matrix.nbytes for matrix in matrices.values())
        if num_bytes > MAX_CACHE_SHARE * self._cache.max_bytes:
            logger.info("The packed weights are not cached. With a larger cache_max_gb, later starts are faster.")
            return
        assert loaded_model.source
        manifest = manifest_of(loaded_model.source, loaded_model.report)
        manifest |= {"packed_for": loaded_model.program.kernels, "kv_cache_dtype": self._cache_dtype}
        self._cache.add_soon(self._key, manifest, partial(write_packed, matrices=matrices), num_bytes)

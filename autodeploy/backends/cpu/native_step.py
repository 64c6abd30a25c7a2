"""What the kernels read besides their instructions: a checked copy of the step, and scratch for the threads."""

from array import array
from collections.abc import Mapping

from autodeploy.backends.cpu.bounds import check_step
from autodeploy.backends.cpu.library import Fields, ffi
from autodeploy.backends.cpu.thread_count import WINDOW_SECONDS, ThreadCount
from autodeploy.backends.program import StepLimits
from autodeploy.core.step_input import StepInput, resolve_future_tokens
from autodeploy.core.values import Values


class NativeStep:
    """Holds the `Batch` and the `Workspace` of program.h.

    Args:
        arrays: The int32 arrays that a step is copied into, by the names of the fields of `StepInput`.
        batch: The pointers of the `Batch`.
        workspace: The fields of the `Workspace`.
        limits: The largest step that the memory holds.
        vocab_size: The number of valid token ids.
        embedding_width: The width of the embeddings that may come with a step, or None if the plan takes none.
    """

    def __init__(
        self,
        arrays: Mapping[str, memoryview],
        batch: Fields,
        workspace: Fields,
        limits: StepLimits,
        vocab_size: int,
        embedding_width: int | None = None,
    ) -> None:
        self.batch = ffi.new("Batch *", batch)
        self.workspace = ffi.new("Workspace *", workspace)
        self._arrays = arrays
        self._limits = limits
        self._vocab_size = vocab_size
        self._embedding_width = embedding_width
        self._thread_count = ThreadCount(self.workspace.threads)

    def stage(self, step: StepInput, sampled: Values | None) -> None:
        """Checks the step and copies it into the arrays. A step that is too large or malformed fails here, not in C."""
        token_ids = step.token_ids
        if sampled is not None:
            tokens = [max(token, 0) for token in sampled.tolist()]  # The result of a failed row's -1 is thrown away.
            token_ids = array("i", resolve_future_tokens(token_ids, tokens))
        check_step(step, token_ids, self._limits, self._vocab_size, self._embedding_width)
        if self._limits.layer_groups:
            step = self._limits.layer_groups.spread(step)
        for name, staged in self._arrays.items():
            values = getattr(step, name)
            staged[: len(values)] = values
        if sampled is not None:
            self._arrays["token_ids"][: len(token_ids)] = token_ids
        batch = self.batch
        batch.num_tokens = len(token_ids)
        batch.num_sequences = len(step.context_lengths)
        batch.num_logit_rows = len(step.logit_rows)
        batch.num_embeddings = len(step.embedding_rows)
        batch.num_horizons = len(step.horizons)
        batch.has_state_routes = bool(step.state_routes)
        if self.workspace.wall_seconds > WINDOW_SECONDS:
            self._adjust_threads()

    def _adjust_threads(self) -> None:
        workspace = self.workspace
        times = (workspace.wall_seconds, workspace.cpu_seconds, workspace.wait_seconds)
        workspace.threads = self._thread_count.update(*times)
        workspace.wall_seconds = workspace.cpu_seconds = workspace.wait_seconds = 0

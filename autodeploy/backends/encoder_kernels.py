"""`EncoderKernels`, the interface through which a vision encoder's layers and attention run on a backend's kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from autodeploy.core.step_input import StepInput
from autodeploy.ops.constants import Constants
from autodeploy.ops.state import PagedCache
from autodeploy.plan import CacheSpec, Node, Plan
from autodeploy.utils.time_slices import pause_point

BLOCK_SIZE = 64  # Of the KV cache that an attention holds while it runs.
# The ops that a layer's plan may have. Each computes a row from that row alone.
ROW_OPS = {"linear", "gated_linear", "norm", "add_norm", "activate", "clamp", "add", "mul", "gather", "columns"}
_MIN_ROWS = 48  # With fewer, a matmul would wait for its weights.

RunRows = Callable[[Tensor], Tensor]  # Its result is valid until the next call of any kernel.


def layer_nodes(plan: Plan) -> tuple[Node, list[Node]]:
    """Returns the input of a layer's plan, and the nodes that compute from it.

    A capture starts at token ids, so a lookup of those stands for the input.
    """
    _, lookup, *nodes = plan.runtime_nodes()
    return lookup, nodes


class EncoderKernels(ABC):
    """Runs the parts of a vision encoder, a chunk of rows at a time. After each chunk the encoder can pause.

    Attributes:
        precision: The narrowest type that a computed value passes through.
        weight_bytes: The size of the weights of all layers that are loaded.
    """

    precision: torch.dtype
    weight_bytes: int

    def __init__(self, max_rows: int, chunk_flops: float) -> None:
        """A chunk has at most `max_rows` rows, and about `chunk_flops` of arithmetic."""
        self.max_rows = max_rows
        self._chunk_flops = chunk_flops
        self._queued_flops = 0

    def load_layer(self, plan: Plan, constants: Constants) -> Callable[[Tensor], Tensor]:
        """Loads the weights of a plan of `ROW_OPS`, and returns the function that runs it on [..., width]."""
        run_rows = self._load(plan, constants)
        width = plan.output.width
        row_flops = sum(2 * node["weight"].width for node in layer_nodes(plan)[1] if node["weight"])

        def run(x: Tensor) -> Tensor:
            rows = x.reshape(-1, x.shape[-1])
            out = rows.new_empty(len(rows), width)
            for chunk in self._chunks(len(rows), row_flops):
                out[chunk] = run_rows(rows[chunk])
            return out.view(*x.shape[:-1], width)

        return run

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Returns the attention of each query over all keys. All tensors are [token, head, dim]."""
        length, kv_heads, key_dim = key.shape
        num_queries, heads, _ = query.shape
        value_dim = value.shape[2]
        blocks = range(-(-length // BLOCK_SIZE))
        spec = CacheSpec(kv_heads, key_dim, value_dim)
        cache = self._cache(spec, len(blocks))

        def step_of(start: int, stop: int) -> StepInput:
            step = StepInput(BLOCK_SIZE)
            step.add([0] * (stop - start), start, blocks, num_logits=0)
            return step

        for chunk in self._chunks(length, row_flops=1):
            self._write_cache(key[chunk].flatten(1), value[chunk].flatten(1), cache, step_of(chunk.start, chunk.stop))
        out = query.new_empty(num_queries, heads * value_dim)
        for chunk in self._chunks(num_queries, 2 * length * heads * (key_dim + value_dim), max_rows=length):
            # A step's tokens end their context. Since each sees all of it, any queries can stand there.
            step = step_of(length - (chunk.stop - chunk.start), length)
            step.make_bidirectional()
            out[chunk] = self._paged_attention(query[chunk].flatten(1), cache, step, scale)
        return out.view(num_queries, heads, value_dim)

    def _chunks(self, num_rows: int, row_flops: int, max_rows: int | None = None) -> Iterator[slice]:
        """Yields even chunks of the rows. Whenever a chunk's worth of work has been done, the encoder may pause."""
        most = max(_MIN_ROWS, int(self._chunk_flops / row_flops))
        most = min(most, self.max_rows, max_rows or most)
        num_chunks = -(-num_rows // most)
        for index in range(num_chunks):
            chunk = slice(num_rows * index // num_chunks, num_rows * (index + 1) // num_chunks)
            yield chunk
            self._queued_flops += (chunk.stop - chunk.start) * row_flops
            if self._queued_flops >= self._chunk_flops / 2:
                self._queued_flops = 0
                self._wait()
                pause_point()

    @abstractmethod
    def _load(self, plan: Plan, constants: Constants) -> RunRows:
        """Loads a layer's weights, and returns the function that runs it on up to `max_rows` rows."""

    @abstractmethod
    def _cache(self, spec: CacheSpec, num_blocks: int) -> PagedCache:
        """Returns a KV cache of at least so many blocks. It may be the one of an earlier attention."""

    @abstractmethod
    def _write_cache(self, key: Tensor, value: Tensor, cache: PagedCache, step: StepInput) -> None:
        """Runs the op of this name."""

    @abstractmethod
    def _paged_attention(self, query: Tensor, cache: PagedCache, step: StepInput, scale: float) -> Tensor:
        """Runs the op of this name."""

    def _wait(self) -> None:  # noqa: B027
        """Waits for the work that has been queued, so that the host's clock shows its time."""

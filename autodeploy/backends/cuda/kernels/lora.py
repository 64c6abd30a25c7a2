"""LoRA adapters on the device, and the Triton kernels that add them to a matmul, for any mix of adapters in a step.

Kernels find an adapter's matrices, its rank and their scratch memory by reading addresses from tables. The tables never
move and no grid depends on them, so a CUDA graph stays valid whatever is loaded later.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from autodeploy.backends.cuda.kernels.dense import strided
from autodeploy.backends.program import Limits, aligned
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.ops.state import Batch
from autodeploy.ops.weight_slices import WeightSlice

_BLOCK_RANK = 16  # Ranks are padded with zeros to a multiple of it.
_BLOCK_ROWS = 16
_RANK_PROGRAMS = 4
_SPLITS = tl.constexpr(8)  # Few rows would leave most of the GPU idle, so their input features are split.
_NO_SLOT = tl.constexpr(2**30)


@dataclass
class LoraTable:
    """Where the kernels find the adapters of one matmul."""

    entries: Tensor  # [slot, 4]: the rank, and the addresses of `down`, `up` and `gains`. 0 stands for none.
    scratch: Tensor  # The address of the projections, and their stride between rows.
    scratch_rows: int


class LoraTables:
    """Holds the weights of the loaded adapters on the device, and a `LoraTable` for each matmul that takes adapters."""

    def __init__(
        self, slices: list[list[WeightSlice]], limits: Limits, device: torch.device, dtype: torch.dtype
    ) -> None:
        """`slices` has, for each matmul, the slices of the model's weights that its matrix consists of."""
        self._slices = slices
        self._device = device
        self._dtype = dtype
        self._entries = torch.zeros(len(slices), limits.max_adapters + 1, 4, dtype=torch.int64, device=device)
        self._scratch = torch.zeros(2, dtype=torch.int64, device=device)
        self._projections = torch.empty(limits.max_tokens, 0, device=device)  # As wide as the largest rank so far.
        self._weights: dict[int, list[list[Tensor]]] = {}  # By slot. It keeps what the entries point to alive.
        self.tables = [LoraTable(entries, self._scratch, limits.max_tokens) for entries in self._entries]

    def set(self, slot: int, adapter: Adapter) -> None:
        """Loads an adapter into a slot.

        The copies queue up behind any step under way. If memory runs out, the slot stays as it was.
        """
        weights = []
        entries = torch.zeros(len(self._slices), 4, dtype=torch.int64)
        for entry, slices in zip(entries, self._slices, strict=True):
            lora_weights = adapter.for_slices(slices)
            if not lora_weights:
                continue
            tensors = self._upload(lora_weights)
            weights.append(tensors)
            addresses = [tensor.data_ptr() for tensor in tensors]
            entry[: 1 + len(tensors)] = torch.tensor([len(tensors[0]), *addresses])

        rank = max(entries[:, 0].tolist(), default=0)
        if rank > self._projections.shape[1]:
            self._projections = self._projections.new_empty(len(self._projections), rank)
            self._scratch.copy_(torch.tensor([self._projections.data_ptr(), rank]))
        self._entries[:, slot].copy_(entries)
        self._weights[slot] = weights

    def _upload(self, lora_weights: LoraWeights) -> list[Tensor]:
        """Copies `down`, `up` and any `gains` to the device. Both matrices are [padded rank, feature] there."""
        rank = len(lora_weights.down)
        padding = (0, 0, 0, aligned(rank, _BLOCK_RANK) - rank)
        tensors = []
        for matrix in (lora_weights.down, lora_weights.up.T):
            padded = functional.pad(matrix, padding).contiguous()
            tensors.append(padded.to(self._device, self._dtype))
        if lora_weights.gains is not None:
            tensors.append(lora_weights.gains.to(self._device, torch.float32, copy=True))
        return tensors


@triton.jit
def _rows_and_slots(
    count: tl.tensor, slots: tl.tensor, logit_rows: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of this program's tile, and the adapter slot of each."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    tokens = rows
    if logit_rows is not None:
        tokens = tl.load(logit_rows + rows, rows < count, 0)
    return rows, tl.load(slots + tokens, rows < count, 0)


@triton.jit
def _next_slot(row_slots: tl.tensor, after: tl.tensor) -> tl.tensor:
    """The lowest of `row_slots` above `after`, or _NO_SLOT if there is none."""
    return tl.min(tl.where(row_slots > after, row_slots, _NO_SLOT))


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["count", "splits"])
def _down_kernel(
    x: tl.tensor, x_stride: tl.tensor,
    count: tl.tensor, slots: tl.tensor, logit_rows: tl.tensor, entries: tl.tensor, scratch: tl.tensor,
    splits: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_RANK: tl.constexpr,
    DEPTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies each row by its adapter's down projection (A), into scratch memory. vLLM calls this "shrink".

    There is one program for each tile of rows, split of the input features and share of the LoRA rank. It takes the
    adapters of its rows one after another.
    """
    rows, row_slots = _rows_and_slots(count, slots, logit_rows, BLOCK_ROWS)
    split = tl.program_id(1)
    depths = tl.arange(0, BLOCK_DEPTH)
    targets = _pointer(tl.load(scratch), tl.float32) + (rows * splits + split) * tl.load(scratch + 1)
    slot = _next_slot(row_slots, 0)
    while slot < _NO_SLOT:
        rank = tl.load(entries + 4 * slot).to(tl.int32)
        down = _pointer(tl.load(entries + 4 * slot + 1), x.dtype.element_ty)
        for first in range(tl.program_id(2) * BLOCK_RANK, rank, tl.num_programs(2) * BLOCK_RANK):
            ranks = first + tl.arange(0, BLOCK_RANK)[None, :]
            sums = tl.zeros([BLOCK_ROWS, BLOCK_RANK], tl.float32)
            for start in range(split * BLOCK_DEPTH, DEPTH, splits * BLOCK_DEPTH):
                columns = start + depths
                inputs = tl.load(
                    x + rows * x_stride + columns[None, :], (row_slots == slot) & (columns < DEPTH)[None, :], 0
                )
                tile = tl.load(down + ranks * DEPTH + columns[:, None], (columns < DEPTH)[:, None], 0)
                sums = tl.dot(inputs, tile, sums, input_precision="ieee")
            tl.store(targets + ranks, sums, row_slots == slot)
        slot = _next_slot(row_slots, slot)


@triton.jit(do_not_specialize=["count", "splits"])
def _up_kernel(
    out: tl.tensor, bias: tl.tensor,
    count: tl.tensor, slots: tl.tensor, logit_rows: tl.tensor, entries: tl.tensor, scratch: tl.tensor,
    splits: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_RANK: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies the scratch memory by each row's up projection (B), and adds that to `out`. vLLM calls this "expand".

    There is one program for each tile of rows and of outputs. It leaves the rows without an adapter alone.
    """
    rows, row_slots = _rows_and_slots(count, slots, logit_rows, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)[None, :]
    projections = _pointer(tl.load(scratch), tl.float32)
    stride = tl.load(scratch + 1)
    slot = _next_slot(row_slots, 0)
    while slot < _NO_SLOT:
        rank = tl.load(entries + 4 * slot).to(tl.int32)
        up = _pointer(tl.load(entries + 4 * slot + 2), out.dtype.element_ty)
        inside = (row_slots == slot) & (columns < WIDTH)
        sums = tl.load(out + rows * WIDTH + columns, inside, 0).to(tl.float32)
        for first in range(0, rank, BLOCK_RANK):
            ranks = first + tl.arange(0, BLOCK_RANK)
            projected = tl.zeros([BLOCK_ROWS, BLOCK_RANK], tl.float32)
            for split in tl.static_range(_SPLITS):
                sources = projections + (rows * splits + split) * stride + ranks[None, :]
                projected += tl.load(sources, tl.where(row_slots == slot, splits, 0) > split, 0)
            tile = tl.load(up + ranks.to(tl.int64)[:, None] * WIDTH + columns, columns < WIDTH, 0)
            sums = tl.dot(projected.to(tile.dtype), tile, sums, input_precision="ieee")
        address = tl.load(entries + 4 * slot + 3)
        if address != 0:
            gains = tl.load(_pointer(address, tl.float32) + columns, columns < WIDTH, 0)
            sums *= gains
            if bias is not None:  # It is in the sums already, and takes no gain.
                sums += (1 - gains) * tl.load(bias + columns, columns < WIDTH, 0).to(tl.float32)
        tl.store(out + rows * WIDTH + columns, sums, inside)
        slot = _next_slot(row_slots, slot)


def add_lora(
    sums: Tensor, x: Tensor, bias: Tensor | None, table: LoraTable, batch: Batch, on_logit_rows: bool
) -> Tensor:
    """Adds each row's adapter to `sums`, in place, and returns them.

    `sums` is the base matmul of `x`, with `bias` added already. `on_logit_rows` says that `x` has a row for each of the
    step's rows of logits, and not for each token.
    """
    count = len(x)
    tiles = triton.cdiv(len(x), _BLOCK_ROWS)
    splits = max(1, min(_SPLITS.value, table.scratch_rows // count))
    logit_rows = batch.logit_rows if on_logit_rows else None
    shared = (count, batch.adapter_slots, logit_rows, table.entries, table.scratch, splits, _BLOCK_ROWS, _BLOCK_RANK)
    _down_kernel[tiles, splits, _RANK_PROGRAMS](*strided(x), *shared, DEPTH=x.shape[1], BLOCK_DEPTH=128)
    _up_kernel[tiles, triton.cdiv(sums.shape[1], 128)](sums, bias, *shared, WIDTH=sums.shape[1], BLOCK_WIDTH=128)
    return sums

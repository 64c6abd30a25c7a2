"""The checks that the kernel tests rely on, shown to find planted faults."""

import pytest
import torch
import triton
import triton.language as tl

from tests.support.gpu.strict_memory import faults

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="A GPU runs the kernels itself.")


@triton.jit
def _copy(out, x, start, target, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + target + offsets, tl.load(x + start + offsets))


@triton.jit
def _copy_through_a_table(out, table, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + offsets))


@triton.jit
def _move(out, x, step_out, step_in):
    tl.store(out + tl.program_id(0) * step_out, tl.load(x + tl.program_id(0) * step_in) + 1)


@triton.jit
def _last_one_sums(out, parts, counter, COUNTS: tl.constexpr):
    tl.store(parts + tl.program_id(0), tl.program_id(0) + 1.0)
    arrived = tl.atomic_add(counter, 1) if COUNTS else tl.program_id(0)
    if arrived == 3:
        tl.store(out, tl.sum(tl.load(parts + tl.arange(0, 4))))


@triton.jit
def _arithmetic(out, a, b, count):
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(a + offsets)
    y = tl.load(b + offsets)
    for _ in range(count):
        tl.store(out + offsets, tl.where(x < y, -x * y + 1.5, x - y))
    tl.store(out + 256 + offsets, tl.dot(x, y))
    tl.store(out + 512 + offsets, tl.sum(x, 1, keep_dims=True) + tl.zeros_like(x))


def finds(message, launch):
    with pytest.raises(Exception, match=message):
        launch()
    assert message in faults.pop()


def converted(x, dtype):
    out = torch.empty(x.shape, dtype=dtype)
    _copy[(1,)](out, x, 0, 0, len(x))
    return out


@pytest.mark.parametrize(("start", "target", "kind"), [(1, 0, "load"), (-1, 0, "load"), (0, 1, "store")])
def test_an_overrun_is_found(start, target, kind):
    finds(f"{kind} out of bounds", lambda: _copy[(1,)](torch.zeros(8), torch.zeros(8), start, target, 8))


def test_an_overrun_into_another_argument_of_the_same_buffer_is_found():
    x, out = torch.zeros(16).chunk(2)
    finds("load out of bounds", lambda: _copy[(1,)](out, x, 8, 0, 8))


def test_an_address_from_a_table_is_held_to_its_tensor():
    out = torch.zeros(16)
    x = torch.arange(8.0)
    table = torch.tensor([x.data_ptr()])
    _copy_through_a_table[(1,)](out, table, 8)
    assert out[:8].equal(x)
    finds("load out of bounds", lambda: _copy_through_a_table[(1,)](out, table, 16))


def test_races_are_found():
    x = torch.arange(4.0)
    finds("a race between two stores", lambda: _move[(2,)](torch.zeros(1), x, 0, 1))
    finds("a race between a load and a store", lambda: _move[(2,)](x[1:], x, 1, 1))
    finds("a race between a load and a store", lambda: _move[(2,)](x, x[1:], 1, 1))


def test_work_in_place_and_stores_of_one_value_are_no_race():
    x = torch.arange(2.0)
    out = torch.zeros(1)
    _move[(2,)](x, x, 1, 1)
    _move[(2,)](out, x, 0, 0)
    assert (x.tolist(), out.item()) == ([1, 2], 2)


def test_an_atomic_counter_orders_programs():
    out = torch.zeros(1)
    parts = torch.zeros(4)
    counter = torch.zeros(1, dtype=torch.int32)
    _last_one_sums[(4,)](out, parts, counter, True)
    assert out.item() == 10
    finds("a race between a load and a store", lambda: _last_one_sums[(4,)](out, parts, counter, False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_casts_round_to_nearest_even(dtype):
    """Every bfloat16, what lies halfway to the next, and the float32 on each side of those."""
    bits = (torch.arange(-(2**16), 2**16, dtype=torch.int32) << 15)[:, None] + torch.tensor([-1, 0, 1, 2]).int()
    x = bits.flatten().view(torch.float32)
    largest = torch.finfo(dtype).max
    expected = (x if dtype == torch.bfloat16 else x.clamp(-largest, largest)).to(dtype)
    exactly = {"atol": 0, "rtol": 0, "equal_nan": True}
    torch.testing.assert_close(converted(x, dtype).float(), expected.float(), **exactly)
    for wider in (torch.float32, torch.bfloat16, torch.float16):
        torch.testing.assert_close(converted(expected, wider), expected.to(wider), **exactly)


def test_integers_convert_to_and_from_bfloat16():
    x = torch.arange(-512, 512, dtype=torch.int32)
    assert converted(x, torch.bfloat16).equal(x.bfloat16())
    assert converted(x.bfloat16(), torch.int32).equal(x.bfloat16().int())


def test_arithmetic_in_bfloat16():
    x, y = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    out = torch.empty(3, 16, 16)
    _arithmetic[(1,)](out, x, y, 1)
    assert out[0].equal(torch.where(x < y, -x * y + 1.5, x - y).float())
    torch.testing.assert_close(out[1], x.float() @ y.float())
    torch.testing.assert_close(out[2, :, 0].bfloat16(), x.sum(1))


def test_a_dot_of_float32_is_tf32_unless_it_asks_for_more():
    out = torch.empty(3, 16, 16)
    _arithmetic[(1,)](out, torch.full((16, 16), 1 + 2**-10 + 2**-11), torch.eye(16), 1)
    assert out[1].unique().tolist() == [1 + 2**-10]

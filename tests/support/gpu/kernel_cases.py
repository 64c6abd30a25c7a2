"""Runs small plans on the Triton kernels, and compares them with the ops' definitions."""

import torch

from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.graph.nodes import columns
from autodeploy.plan import rows
from tests.support.gpu.fake_gpu import HAS_GPU, slow, some_gpu
from tests.support.op_cases import (
    NUM_IDS,
    Case,
    _conv,
    run,
    scan_op,
)

DTYPES = [torch.float32, torch.bfloat16, slow(torch.float16)]

SLOW_IN_16_BITS = [torch.float32, slow(torch.bfloat16), slow(torch.float16)]


def on_gpu(dtype, graph_sizes=()):
    """A function for `Case.program` that makes a `CudaProgram` with its cache, and with graphs of these sizes."""

    def make(plan, constants, limits):
        program = CudaProgram(plan, constants, limits, some_gpu(), dtype)
        program.allocate_cache(limits.num_blocks, graph_sizes)
        return program

    return make


def assert_matches(build, dtype, steps, block_size=32, cache_dtype=None, spans=(), graph_sizes=()):
    """Asserts that the kernels give what the definitions give, which get the same rounded inputs and use float32."""
    case = Case(dtype)
    output = build(case)
    options = {"cache_dtype": cache_dtype or dtype, "block_size": block_size}
    program = case.program(on_gpu(dtype, graph_sizes), output, **options)
    assert not program.pytorch_ops
    expected = run(case.program(PyTorchProgram, output, **options), *steps, block_size=block_size, spans=spans)
    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(
        run(program, *steps, block_size=block_size, spans=spans), expected, atol=tolerance, rtol=tolerance
    )


def _many_experts(case):
    """Random logits would tie in bfloat16, and either order of two experts would then be right."""
    distinct = torch.rand(NUM_IDS, 256, generator=case.generator).argsort(1) / 64
    logits = rows("embedding", 256, table=case.given(distinct), ids=case.ids)
    ids = columns(rows("route", 16, logits=logits, count=8, scoring="softmax", normalised=False), 8, 16)
    weight = case.weight(256, 64, 256)
    return rows("expert_linear", 256, x=case.input(256), weight=weight, ids=ids, gated=True, activation="silu")


REAL_SIZES = {
    "deepseek attention": lambda case: case.attention(128, 1, 576, 512),
    "many experts": _many_experts,
    "mamba": lambda case: scan_op(case, 1, 1, 16, 5120, "rates"),
    "mamba 2": lambda case: scan_op(case, 80 if HAS_GPU else 2, 1, 128, 64, "head"),
    "delta rule": lambda case: scan_op(case, 32 if HAS_GPU else 2, 2, 128, 128, "head", delta=True),
    "odd delta rule": lambda case: scan_op(case, 2, 2, 96, 192, "key", delta=True),
    "wide convolution": lambda case: _conv(case, 8192, 4, activation="silu"),
    "convolution longer than a tile": lambda case: _conv(case, 40, 19),
    "convolution of one tap": lambda case: _conv(case, 40, 1),
}

"""Every launcher for a matmul with quantized weights or with experts, against the op's definition."""

import logging
from dataclasses import replace

import pytest
import torch
from triton.runtime import KernelInterface

from autodeploy import LLM
from autodeploy.backends.cuda.kernels import fp8_matmul, matmul_dispatch, moe, weight_only
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.ops import dense
from autodeploy.ops import moe as moe_definitions
from autodeploy.plan import rows
from autodeploy.quantization.quantized_weight import BITS, QuantizedWeight
from tests.scripts.make_quantized import FOLDER
from tests.support import quantized_cases, tiny
from tests.support.gpu import machine_code
from tests.support.gpu.engines import SMALL
from tests.support.gpu.fake_gpu import HAS_GPU, slow, some_gpu
from tests.support.gpu.kernel_cases import on_gpu
from tests.support.gpu.scaled_mm import scaled_mm
from tests.support.op_cases import BATCH, run
from tests.support.paths import SCRIPTS
from tests.support.quantized_cases import LAYOUTS, PUBLISHED, WIDE_GROUPS, Named, every_code

ALL = LAYOUTS | WIDE_GROUPS | PUBLISHED
TYPES = [torch.bfloat16, slow(torch.float16)]
BY_ROW = WIDE_GROUPS["fp8, by row"]
BY_GROUP = WIDE_GROUPS["fp8, groups of 128"]
EAGER = SMALL | {"compile_backend": "torch-simple"}  # A replay would hide its launches.
heavy = pytest.mark.heavy if not HAS_GPU else lambda test: test
LACKS_BLOCKS = HAS_GPU and (some_gpu().capability != (9, 0) or torch.version.cuda < "12.9")
needs_fp8 = pytest.mark.skipif(LACKS_BLOCKS, reason="It needs Hopper and CUDA 12.9.")


@pytest.fixture(autouse=True)
def scaled_calls(monkeypatch):
    """The operands of each scaled matmul."""
    calls = []
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **more: calls.append(args) or scaled_mm(*args, **more))
    if not HAS_GPU:
        monkeypatch.setattr(torch.version, "cuda", "13.0")
    return calls


@pytest.fixture
def launches(monkeypatch):
    """The name and the grid of each kernel that is launched."""
    seen = []
    index = KernelInterface.__getitem__

    def noted(kernel, grid):
        seen.append((kernel.fn.__name__, grid))
        return index(kernel, grid)

    monkeypatch.setattr(KernelInterface, "__getitem__", noted)
    return seen


def on_device(*values):
    device = some_gpu().device
    return [GpuQuantizedWeight.pack(x, device) if isinstance(x, QuantizedWeight) else x.to(device) for x in values]


def assert_close(actual, expected, dtype):
    tolerance = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def exact_launchers(op, dtype, weight, gpu=None):
    return [x for x in matmul_dispatch.candidates(gpu or some_gpu(), dtype, [weight])[op] if not hasattr(x, "exact")]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("layout", [slow(x) if x in PUBLISHED.keys() - {"q5_k", "nvfp4"} else x for x in ALL])
@pytest.mark.parametrize("count", [3, slow(20), slow(70)])
def test_each_launcher_with_a_bias_and_a_gate(layout, dtype, count, launches):
    """The last tile of outputs is ragged, and so is the last split, which ends a whole tile of inputs early."""
    case = Named()
    matrix = case.quantized((140, 640 if "128" in layout else 600), **ALL[layout])
    x = case.random(count, 700).to(dtype)[:, : matrix.shape[1]]
    bias = case.random(140).to(dtype)
    operands = on_device(x, matrix, bias)
    tuned, plain = exact_launchers("gated_linear", dtype, operands[1])
    for launcher in (tuned, plain):
        assert_close(launcher(*operands, "silu"), dense.gated_linear(x.float(), matrix, bias, "silu"), dtype)
    (grid,) = [grid for name, grid in launches if name == "_weight_only_kernel"]
    assert grid[2] > 1 or count > 32


@pytest.mark.parametrize("count", [1, 40, 70, slow(130), 257])
def test_splits_tiles_and_cublas(count, monkeypatch):
    monkeypatch.setattr(weight_only, "_MAX_TILES", 2)
    case = Named()
    matrix = case.quantized((130, 1100), **ALL["int4"])
    x = case.random(count, 1100).bfloat16()
    actual = weight_only.linear(some_gpu(), *on_device(x, matrix), None, "gelu", count == 70)
    defined = dense.gated_linear if count == 70 else dense.linear
    assert_close(actual, defined(x.float(), matrix, None, "gelu"), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("kind", "capability"), [*((kind, None) for kind in BITS), ("fp8", (8, 0))])
def test_the_bit_tricks_give_every_code_exactly_in_every_column(kind, capability, dtype):
    gpu = some_gpu()
    gpu.capability = capability or gpu.capability
    matrix = every_code(kind)
    actual = weight_only.linear(gpu, *on_device(torch.eye(32, dtype=dtype), matrix), None, None, False)
    assert actual.T.float().cpu().equal(matrix.dequantize())


@pytest.mark.parametrize("device", ["sm_80", "sm_89", "sm_90"])
def test_llamas_matmuls_give_every_multiprocessor_a_program(device):
    gpu = machine_code.stand_in(device)
    for hidden, inner, qkv in ((4096, 14336, 6144), (8192, 28672, 10240)):
        for height, depth in ((qkv, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)):
            for count in (1, 16, 32, 64):
                tiles = height // 128 * -(-count // weight_only.tile_tokens(gpu, count))
                programs = tiles * weight_only.count_splits(gpu, count, height, depth)
                assert programs >= gpu.multiprocessors, (height, depth, count)


def rounded(x, size):
    groups = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % size)).unflatten(1, (-1, size))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-20)
    return ((groups * (448 / largest)).to(torch.float8_e4m3fn).float() * (largest / 448)).flatten(1)[:, : x.shape[1]]


def in_blocks(case, height, depth):
    matrix = case.quantized((height, depth), **BY_GROUP)
    return replace(matrix, scales=matrix.scales[torch.arange(height) // 128])


def by_tensor(case, height, depth):
    matrix = case.quantized((height, depth), **BY_ROW)
    return replace(matrix, scales=matrix.scales[:1].expand(height, 1))


# Each matrix, and the shape of the scales that PyTorch gets for it.
SCALED = {
    "by row, padded": (lambda case: case.quantized((32, 200), **BY_ROW), (1, 32)),
    "merged tensors": (lambda case: QuantizedWeight.concat([by_tensor(case, n, 96) for n in (64, 16, 16)]), (1, 96)),
    "a rank's columns": (lambda case: by_tensor(case, 32, 256).select(1, torch.arange(128, 256)), (1, 32)),
    "merged blocks": (lambda case: QuantizedWeight.concat([in_blocks(case, 128, 512) for _ in "ab"]), (4, 2)),
    "a rank's blocks": (lambda case: in_blocks(case, 128, 1024).select(1, torch.arange(512, 1024)), (4, 1)),
    "three groups of blocks": (lambda case: in_blocks(case, 128, 384), (3, 128)),
    "merged inside a block": (
        lambda case: QuantizedWeight.concat([in_blocks(case, n, 512) for n in (64, 192)]),
        (4, 256),
    ),
}


@needs_fp8
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", SCALED)
def test_fp8_weights_go_to_the_scaled_matmul_as_they_lie(name, dtype, scaled_calls):
    case = Named()
    build, scales_shape = SCALED[name]
    matrix = build(case)
    x = case.random(3, matrix.shape[1]).to(dtype)
    bias = case.random(len(matrix.codes)).bfloat16().to(dtype)
    x[1], x[2, :40] = 0, x[2, :40] / 1000
    operands = on_device(x, matrix, bias)
    launcher = matmul_dispatch.candidates(some_gpu(), dtype, [operands[1]])["gated_linear"][0]
    expected = dense.gated_linear(rounded(x, operands[1].group_size), matrix, bias, "silu")
    assert launcher.rounds_inputs
    assert_close(launcher(*operands, "silu"), expected, torch.bfloat16)
    ((_, codes, _, scales),) = scaled_calls
    assert (codes.data_ptr(), scales.shape) == (operands[1].codes.data_ptr(), scales_shape)


@needs_fp8
def test_activations_get_the_nearest_codes_and_a_row_of_nan_stays_alone():
    x = Named().random(3, 256).bfloat16()
    x[1, 5] = torch.nan
    codes, scales = fp8_matmul.quantize_activations(*on_device(x), 2, 128)
    actual = (codes.float() * scales.T.repeat_interleave(128, 1)).cpu()
    errors = [(values[[0, 2]] - x[[0, 2]]).abs() for values in (actual, rounded(x, 128))]  # A tie may go either way.
    torch.testing.assert_close(*errors, atol=2e-6, rtol=0)
    assert actual[1, 5].isnan()
    assert not actual[3:].any()


@pytest.mark.parametrize(
    ("device", "cuda", "layout", "height", "is_supported"),
    [
        ("sm_89", "12.8", BY_ROW, 32, True),
        ("sm_90", "12.9", BY_GROUP, 32, True),
        ("sm_86", "13.0", BY_ROW, 32, False),
        ("sm_89", "13.0", BY_GROUP, 32, False),
        ("sm_90", "12.8", BY_GROUP, 32, False),
        ("sm_90", "13.0", BY_ROW, 40, False),
        ("sm_90", "13.0", BY_ROW | {"zeros": True}, 32, False),
        ("sm_90", "13.0", LAYOUTS["fp8"], 32, False),
        ("sm_90", "13.0", BY_ROW | {"kind": "int8"}, 32, False),
    ],
)
def test_what_pytorch_does_not_support_is_not_rounded(device, cuda, layout, height, is_supported, monkeypatch):
    (weight,) = on_device(Named().quantized((height, 256), **layout))
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for dtype, rounds in ((torch.bfloat16, is_supported), (torch.float32, False)):
        launchers = matmul_dispatch.candidates(machine_code.stand_in(device), dtype, [weight])["linear"]
        assert any(hasattr(x, "rounds_inputs") for x in launchers) == rounds


@needs_fp8
def test_a_program_with_graphs_and_adapters_rounds_unless_the_step_is_exact(scaled_calls):
    case = Named(**BY_ROW)
    x = rows("linear", 32, x=case.input(64), weight=case.weight(32, 64))
    output = rows("select_rows", 32, x=x, batch=BATCH)
    program = case.program(on_gpu(torch.bfloat16, [1]), output, adapters=1)
    expected = run(case.program(PyTorchProgram, output, adapters=1), [1])
    scaled_calls.clear()
    exact = run(program, [1]).cpu()
    assert not scaled_calls
    assert_close(exact, expected, torch.bfloat16)
    assert 0.005 < (run(program, [1], exact=False).cpu() - exact).norm() / exact.norm() < 0.06


@heavy
@needs_fp8
def test_an_fp8_checkpoint_is_verified_exactly_and_served_rounded(gpu, scaled_calls, caplog):
    with LLM(FOLDER / "ct-fp8-tensor", skip_tokenizer_init=True, dtype="bfloat16", **EAGER) as llm:
        scaled_calls.clear()
        tiny.generate(llm, [[2, 3, 5]], max_tokens=2)
    assert len(scaled_calls) == 2 * 4
    assert not [x for x in caplog.records if x.levelno >= logging.WARNING and "kernel" in x.getMessage()]
    assert 0 < llm.report.quantization_error["kl_divergence"] < 0.05


EXPERTS = ["floats", "int4, shuffled", "fp8, groups of 128"]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("layout", [*EXPERTS, *(slow(x) for x in ALL if x not in EXPERTS)])
@pytest.mark.parametrize("tokens", [2, 9, slow(30), slow(100)])
def test_each_launcher_for_experts(tokens, layout, dtype):
    """One expert takes most pairs, one takes none, and some ids are no expert's."""
    case = Named()
    shape = (3, 70, 256 if "128" in layout else 150)
    weight = (case.random(*shape) / 12).to(dtype) if layout == "floats" else case.quantized(shape, **ALL[layout])
    x = case.random(tokens, 2 * shape[2]).to(dtype)
    bias = case.random(3, 70).to(dtype)
    ids = torch.tensor([2, -1, 2, 0, 2, 2, 2, 3, 2.0])[torch.arange(2 * tokens) % 9].view(tokens, 2)
    expected = moe_definitions.expert_linear(x.float(), weight, bias, ids, "silu", gated=True)
    for launcher in moe.candidates(some_gpu())["expert_linear"]:
        assert_close(launcher(*on_device(x, weight, bias, ids), "silu", gated=True), expected, dtype)


def test_a_layer_sorts_once_and_the_next_step_sorts_again(launches):
    case = Named(**ALL["int4"])
    program = case.program(on_gpu(torch.bfloat16), quantized_cases.experts(case))
    launches.clear()
    run(program, [9], [9])
    names = [name for name, _ in launches]
    assert (names.count("_sort_kernel"), names.count("_weight_only_experts_kernel")) == (2, 4)
    assert not moe._SORTS


@heavy
def test_the_matmuls_of_a_captured_layer_share_their_ids(gpu, launches):
    with LLM(FOLDER / "fp8-experts", skip_tokenizer_init=True, dtype="float32", **EAGER) as llm:
        launches.clear()
        tiny.generate(llm, [list(range(2, 13))], max_tokens=1, prompt_logprobs=0)
    names = [name for name, _ in launches]
    assert names.count("_sort_kernel") == names.count("_route_kernel") == names.count("_experts_kernel") // 2 > 0


@pytest.mark.parametrize("extent", ["each", pytest.param("all", marks=pytest.mark.heavy)])
def test_the_machine_code_is_lean_and_the_warm_up_reaches_every_variant(extent):
    assert machine_code.run_script(SCRIPTS / "compile_matmuls.py", extent)

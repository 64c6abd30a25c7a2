"""Quantized weights, the 8-bit cache and adapters on a GPU, or else under Triton's interpreter."""

import logging

import pytest
import torch

from autodeploy import LLM, LoRARequest, SamplingParams
from autodeploy.backends.cuda.kernels import quantized, rope
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.core.step_input import StepInput
from autodeploy.ops import attention
from autodeploy.ops.state import Batch, PagedCache
from autodeploy.plan import rows
from autodeploy.quantization.quantized_weight import QuantizedWeight
from tests.scripts.make_quantized import FOLDER, dequantized
from tests.support import tiny
from tests.support.gpu.engines import SMALL, count_replays
from tests.support.gpu.fake_gpu import HAS_GPU, slow, some_gpu
from tests.support.gpu.kernel_cases import DTYPES, SLOW_IN_16_BITS, on_gpu
from tests.support.op_cases import ATTENTIONS, BATCH, NUM_IDS, Case, run
from tests.support.quantized_cases import LAYOUTS, PUBLISHED, SCALED, Named, experts, mlp, untied_mlp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
RAGGED = LAYOUTS["int4, zeros, ragged"]
ALL = LAYOUTS | PUBLISHED


def assert_close(actual, expected, dtype):
    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=tolerance)


def assert_matches(case, output, dtype, counts):
    program = case.program(on_gpu(dtype), output)
    steps = [[count] for count in counts]
    assert not program.pytorch_ops
    assert sum(isinstance(x, quantized.GpuQuantizedWeight) for x in program.constants.values()) == len(case.weights)
    assert_close(run(program, *steps), run(case.program(PyTorchProgram, output), *steps), dtype)


@pytest.mark.parametrize("dtype", SLOW_IN_16_BITS, ids=str)
@pytest.mark.parametrize("layout", [slow(x) if x in PUBLISHED.keys() - {"q6_k"} else x for x in ALL])
def test_lookups_and_matmuls_for_each_height_of_tile(layout, dtype):
    case = Named(**ALL[layout])
    assert_matches(case, mlp(case, 140, 40), dtype, [3, 17])


@pytest.mark.parametrize("dtype", SLOW_IN_16_BITS, ids=str)
@pytest.mark.parametrize("layout", ["int4, shuffled", "fp8"])
def test_a_long_prompt_dequantizes_the_matrix_in_pieces(layout, dtype, monkeypatch):
    monkeypatch.setattr(quantized, "_DEQUANTIZED_AT_ONCE", 1)
    monkeypatch.setattr(quantized, "_FEW_ROWS", 4)
    case = Named(**LAYOUTS[layout])
    assert_matches(case, mlp(case, 140, 75), dtype, [5])


@pytest.mark.parametrize("dtype", SLOW_IN_16_BITS, ids=str)
@pytest.mark.parametrize("layout", [x if x in ("int4, shuffled", "fp8") else slow(x) for x in ALL])
def test_experts(layout, dtype):
    case = Named(**ALL[layout])
    assert_matches(case, experts(case), dtype, [1, 9])


@pytest.mark.parametrize("dtype", SLOW_IN_16_BITS, ids=str)
@pytest.mark.parametrize("layout", SCALED)
def test_input_scales_in_the_kernel_and_before_cublas(layout, dtype, monkeypatch):
    monkeypatch.setattr(quantized, "_FEW_ROWS", 4)
    case = Named(**SCALED[layout])
    assert_matches(case, untied_mlp(case, 70, 40), dtype, [3, 5])


def test_a_matrix_for_each_head():
    case = Named(**RAGGED)
    output = rows("expert_linear", 27, x=case.input(150), weight=case.weight(3, 9, 50), bias=case.constant(3, 9))
    assert_matches(case, output, torch.float32, [2])


def test_a_lookup_in_one_ranks_rows():
    case = Named(**RAGGED)
    output = rows("embedding", 300, table=case.weight(NUM_IDS // 2, 300), ids=case.ids, first=20)
    assert_matches(case, rows("select_rows", 300, x=output, batch=BATCH), torch.float32, [20])


@pytest.mark.parametrize(("kind", "bound"), [("int4", 8), ("int4_nl", 8), ("int8", 128), ("fp8", 128)])
def test_every_code_is_dequantized_exactly_and_takes_only_its_bits(kind, bound):
    codes = (torch.arange(256) % (2 * bound) - bound).to(torch.int8)[None]
    matrix = QuantizedWeight(kind, codes, torch.ones(1, 1), torch.zeros(256, dtype=torch.long))
    device = some_gpu().device
    packed = quantized.GpuQuantizedWeight.pack(matrix, device)
    expected = matrix.dequantize()
    actual = quantized.embedding(packed, torch.zeros(1, 1, dtype=torch.int32, device=device), dtype=torch.float32).cpu()
    assert actual[~expected.isnan()].equal(expected[~expected.isnan()])
    assert packed.nbytes == (128 if bound == 8 else 256) + 4


@pytest.mark.parametrize("layout", PUBLISHED)
def test_a_lookup_gives_the_published_values(layout):
    matrix = Named().quantized((5, 288), **PUBLISHED[layout])
    device = some_gpu().device
    ids = torch.arange(5, dtype=torch.int32, device=device)[:, None]
    actual = quantized.embedding(quantized.GpuQuantizedWeight.pack(matrix, device), ids, dtype=torch.float32)
    torch.testing.assert_close(actual.cpu(), matrix.dequantize(), atol=1e-7 if HAS_GPU else 0, rtol=0)  # It may fuse.


@pytest.mark.parametrize("layout", ALL)
def test_packing_loses_nothing(layout):
    matrix = Named().quantized((3, 5, 200), **ALL[layout])
    packed = quantized.GpuQuantizedWeight.pack(matrix, some_gpu().device)
    assert packed.unpack().dequantize().cpu().equal(matrix.dequantize())


def test_the_8_bit_cache_gets_the_reference_codes():
    """A head of zeros has no scale, and one is made of ties."""
    key, value = (torch.randn(3, 3 * dim, generator=torch.Generator().manual_seed(0)) for dim in (20, 40))
    key[0, :20] = 0
    value[1, :40] = torch.tensor([127, *torch.arange(-19.5, 19)])
    step = StepInput(32)
    caches = []
    step.add([0] * 3, 31, [1, 0], 1)
    for write, device in ((rope.write_cache, some_gpu().device), (attention.write_cache, "cpu")):
        stored = [torch.zeros(2, 3, 32, dim, dtype=torch.int8, device=device) for dim in (20, 40)]
        cache = PagedCache(*stored, *torch.zeros(2, 2, 3, 32, device=device))
        write(key.to(device), key.to(device), value.to(device), cache, Batch.of(step, device))
        caches.append(vars(cache))
    torch.testing.assert_close(*caches, check_device=False)


@pytest.mark.parametrize("dtype", SLOW_IN_16_BITS, ids=str)
@pytest.mark.parametrize("name", [x if x in ("large group", "window") else slow(x) for x in ATTENTIONS])
def test_attention_on_an_8_bit_cache(name, dtype):
    """Both programs get the kernel's codes, since a value at the middle of two may round either way."""
    case = Case(dtype)
    steps = [[50, 3], [1, 1]]
    output = ATTENTIONS[name](case)
    program, reference = (case.program(make, output, torch.int8) for make in (on_gpu(dtype), PyTorchProgram))
    assert program.precision == torch.bfloat16
    actual = run(program, *steps)
    (ours,) = program.caches
    (theirs,) = reference.caches

    def share_codes(node, _):
        if node.op == "write_cache":
            is_written = ~theirs.key_scales.isnan()
            for field in ("keys", "values", "key_scales", "value_scales"):
                other = getattr(theirs, field)
                own = getattr(ours, field)[: len(other)].cpu()
                assert (own - other.float())[is_written].abs().max() <= (1 if own.ndim == 4 else 1e-3)
                other[is_written] = own[is_written]

    assert_close(actual, run(reference, *steps, observer=share_codes), dtype)


def step_of(*sequences):
    step = StepInput(32)
    for number, (count, slot) in enumerate(sequences):
        step.add(range(number, number + count), 0, [number, number], min(count, 2), adapter_slot=slot)
    return step


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", [{}, slow(RAGGED)], ids=["floats", "int4"])
def test_each_row_takes_its_own_adapter_and_graphs_outlive_any_change(layout, dtype):
    case = Named(**layout)
    output = mlp(case, 130, 20)
    program, reference = (case.program(make, output, adapters=3) for make in (on_gpu(dtype, [4]), PyTorchProgram))
    graphs = dict(program.graphs.replays)
    addresses = [x.entries.data_ptr() for x in program.adapters]
    decodes = step_of((1, 2), (1, 0), (1, 1))
    mixed = step_of((30, 1), (1, 0), (3, 3), (9, 2))
    changes = [
        (2, case.adapter("w0 w1 w2", 3, gains=True), decodes),
        (1, case.adapter("w0 w1", 70), mixed),
        (2, case.adapter("w2", 1), decodes),
    ]
    for slot, adapter, step in changes:
        before = reference.forward(step)
        program.set_adapter(slot, adapter)
        reference.set_adapter(slot, adapter)
        expected = reference.forward(step)
        assert not before.allclose(expected, atol=0.1)
        assert_close(program.forward(step), expected, dtype)
    assert (program.graphs.replays, [x.entries.data_ptr() for x in program.adapters]) == (graphs, addresses)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("gptq-4-desc-act-asymmetric", "torch-cudagraph"),
        *(slow(x, "torch-cudagraph") for x in ("gptq-gpt2", "ct-packed-mixed", "ct-transposed-experts", "fp8-experts")),
        *(slow(x, "torch-cudagraph") for x in ("modelopt-mixed", "modelopt-nvfp4-stacked", "fp8-scale-fp4-experts")),
        slow("awq", "torch-opt"),
    ],
)
def test_quantized_checkpoints_follow_transformers(gpu, monkeypatch, name, backend):
    if gpu.device.type != "cuda":
        monkeypatch.setattr(torch, "compile", lambda f, real=torch.compile: real(f, backend="aot_eager"))
    replays = count_replays(monkeypatch, gpu)
    with LLM(FOLDER / name, skip_tokenizer_init=True, dtype="float32", compile_backend=backend, **SMALL) as llm:
        replays.clear()
        results = tiny.generate(llm, [[2, 3, 5, 7, 11], [9]], max_tokens=3, logprobs=5)
    module = dequantized(FOLDER / name)
    assert replays == [2, 2]
    assert llm.report.memory["weights"] < sum(x.nbytes for x in module.parameters()) / 2
    for result in results:
        tiny.assert_follows(module, result, 1e-3)


@pytest.mark.parametrize(
    "options", [slow({}), slow({"quantize": "int4", "kv_cache_config": {"dtype": "int8"}})], ids=len
)
def test_adapters_share_a_batch_and_a_graph_as_on_the_cpu(gpu, monkeypatch, checkpoint, tmp_path, options):
    adapters = pytest.importorskip("tests.support.adapters", reason="It needs PEFT.")
    kinds = [{"use_dora": True}, {"r": 20, "target_modules": ["v_proj", "lm_head"]}]
    folders = [adapters.save(tmp_path / str(n), checkpoint, n, **kind) for n, kind in enumerate(kinds)]
    requests = [None, *(LoRARequest(x.name, n, x) for n, x in enumerate(folders))]
    replays = count_replays(monkeypatch, gpu)
    logits = []
    for device in (SMALL, {"compile_backend": "torch-simple"}):
        scripts = [tiny.script([5, 6]) for _ in requests]
        params = [SamplingParams(max_tokens=2, return_generation_logits=True, logits_processor=x) for x in scripts]
        with LLM(checkpoint, enable_lora=True, **device | options) as llm:
            results = llm.generate(tiny.prompts(6) * 3, params, use_tqdm=False, lora_request=requests)
        logits.append(torch.stack([x.outputs[0].generation_logits for x in results]))
    assert replays[-1] == 4
    assert logits[0].isfinite().all()
    assert not logits[0][0].allclose(logits[0][1], atol=0.2)
    torch.testing.assert_close(*logits, atol=4 * torch.finfo(torch.bfloat16).eps if options else 1e-3, rtol=0)


@pytest.mark.parametrize("experts", [slow(0), slow(4)])
def test_a_gguf_file_passes_the_self_test_and_verification_in_16_bits(gpu, tmp_path, caplog, experts):
    gguf_models = pytest.importorskip("tests.support.gguf_models", reason="It needs gguf.")
    types = {"attn_v": "Q6_K", "attn_output": "IQ4_XS", "ffn_down": "Q5_0", "ffn_down_exps": "Q5_K"}
    path = gguf_models.write(tmp_path / "a.gguf", *gguf_models.llama("Q4_K", experts, **types))
    with LLM(path, **SMALL) as llm:
        assert llm.report.verified
        assert llm.report.memory["weights"] < 1.5 * path.stat().st_size
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

"""Verification in narrow types: what it must reject, and what it must let pass."""

import runpy
import sys
from functools import partial
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import hub_kernels

from autodeploy import LLM, DeploymentError, ops
from autodeploy.backends.cuda.kernels.quantized import GpuQuantizedWeight
from autodeploy.backends.cuda.reference import baselines, float32_matrix
from autodeploy.backends.eager_module import ModuleProgram
from autodeploy.backends.tf32 import ieee_convolutions
from autodeploy.engine.multimodal.inputs import MultimodalInputs
from autodeploy.graph import probe
from autodeploy.loader.verification import rounding
from autodeploy.quantization.quantized_weight import QuantizedWeight
from tests.support import planted_faults, tiny, tiny_vision, zoo_models
from tests.support.gpu.emulated_gpu import gpus_or_emulation
from tests.support.gpu.fake_gpu import some_gpu
from tests.support.paths import DATA

SMALL = {"device": "cuda", "mode": "graph", "max_num_tokens": 64, "max_batch_size": 4}
ON_CPU = {"device": "cpu", "mode": "graph", "compile_backend": "torch-simple"}  # It needs no C kernels.
FAULTS = planted_faults.FAULTS | {"a window one wider": planted_faults.wider_window}


@pytest.fixture(scope="module", autouse=True)
def _gpu():
    with gpus_or_emulation():
        yield


def assert_verified(report):
    assert (report.backend, report.verified) == ("cuda", True)
    assert report.float32_logprob_error < 1e-4 < report.max_logprob_error
    assert 0.1 < report.relative_kl < 4
    assert "times what rounding explains" in str(report)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    loaded = planted_faults.Loaded(tiny.save(tmp_path_factory.mktemp("mistral"), "mistral", torch.bfloat16))
    yield loaded
    loaded.program.close()


@pytest.mark.parametrize("place", ["plan", "kernel"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_rejected(windowed, fault, place):
    reason = r"0\.00\d+ is allowed" if place == "plan" else "verification failed"
    with planted_faults.planted(FAULTS[fault], windowed.program, place == "plan"):
        with pytest.raises(DeploymentError, match=reason):
            windowed.verify()
        errors, fixed_limit = windowed.row_errors()
    assert (errors.max() < fixed_limit) == (fault == "RoPE base * 2")  # That one, no fixed limit would find.


def test_a_kernel_s_rope_base_that_is_too_near_for_the_logits_to_show_is_rejected(windowed):
    fault = partial(planted_faults.rope_base, factor=1.01)
    with planted_faults.planted(fault, windowed.program, in_plan=False), pytest.raises(DeploymentError, match="sines"):
        windowed.verify()


def test_without_a_fault_it_passes(windowed):
    assert 1e-3 < windowed.verify() < 0.1
    assert windowed.report.float32_logprob_error < 1e-4


def noisy(exact, sizes, seed):
    return exact + torch.randn(exact.shape, generator=torch.Generator().manual_seed(seed)) * sizes[:, None]


class TestTheLimits:
    EXACT = noisy(torch.zeros(17, 500), torch.full([17], 2.0), seed=0)  # The fixed limit is 0.5.
    USUAL = torch.full([17], 0.02)
    SENSITIVE = torch.tensor([0.02] * 16 + [0.5])

    def compare(self, sizes, *own_sizes):
        samples = (noisy(self.EXACT, own, seed) for seed, own in enumerate(own_sizes, 2))
        return rounding.compare(noisy(self.EXACT, sizes, seed=1), self.EXACT, samples, torch.bfloat16)

    def test_a_row_may_be_as_far_off_as_rounding_puts_that_row(self):
        errors = self.compare(self.SENSITIVE, self.USUAL, self.SENSITIVE, None)  # The last is never drawn.
        assert errors.max_logprob_error > 2 * probe.tolerance(self.EXACT, torch.bfloat16)
        assert 0.5 < errors.relative_kl < 2

    def test_a_sensitive_row_excuses_no_other(self):
        with pytest.raises(DeploymentError, match="logprobs differ"):
            self.compare(self.SENSITIVE.roll(1), self.SENSITIVE)
        with pytest.raises(DeploymentError, match="KL divergence"):
            self.compare(4 * self.USUAL, self.SENSITIVE)

    def test_a_type_that_ruins_most_rows_is_rejected(self):
        with pytest.raises(DeploymentError, match='dtype="float32"'):
            self.compare(25 * self.USUAL, 25 * self.USUAL)

    def test_errors_that_float32_may_have_always_pass(self):
        assert self.compare(self.USUAL / 100, 0 * self.USUAL).relative_kl < 1

    def test_in_float32_only_a_row_that_amplifies_rounding_gets_more_room(self):
        own = [rounding.max_errors(noisy(self.EXACT, self.SENSITIVE, seed=2), self.EXACT)]
        sizes = self.SENSITIVE / 500
        assert rounding.compare_float32(noisy(self.EXACT, sizes, seed=1), self.EXACT, own) > 2e-3
        for wrong in (sizes.roll(1), 10 * sizes, sizes * torch.tensor([1] * 16 + [20])):
            with pytest.raises(DeploymentError, match="logprobs differ"):
                rounding.compare_float32(noisy(self.EXACT, wrong, seed=1), self.EXACT, own)

    def test_with_float32_activations_a_row_may_be_as_far_off_as_a_perturbation_moves_it(self):
        sizes = self.SENSITIVE / 500

        def compare(own_sizes, perturbed_sizes):
            logits = noisy(self.EXACT, own_sizes, seed=1)
            return rounding.compare_directly(logits, self.EXACT, [noisy(logits, perturbed_sizes, 2)], torch.float32)

        assert compare(sizes, sizes) > 2 * probe.FLOAT32_TOLERANCE
        far_row = sizes * torch.tensor([1] * 16 + [20])
        cases = [(sizes, sizes.roll(1)), (sizes, sizes / 5), (10 * sizes, 10 * sizes), (far_row, far_row)]
        for own_sizes, perturbed_sizes in [*cases, (sizes, sizes * torch.nan), (sizes * torch.nan, sizes)]:
            with pytest.raises(DeploymentError, match="logprobs differ"):
                compare(own_sizes, perturbed_sizes)

    def test_nan_never_passes_and_never_excuses(self):
        broken = torch.tensor([0.02] * 16 + [torch.nan])
        with pytest.raises(DeploymentError, match="by nan"):
            self.compare(broken, self.USUAL)
        with pytest.raises(DeploymentError, match="overflow"):
            self.compare(self.SENSITIVE, broken)


def test_on_a_cpu_a_small_fault_in_one_row_is_not_taken_for_rounding(tmp_path, monkeypatch):
    runs = []

    def run_steps(steps, forward, real=probe.run_steps):
        logits = real(steps, forward)
        runs.append(logits.clone())
        logits[-1, 0] += 3 * probe.FLOAT32_TOLERANCE
        return logits

    monkeypatch.setattr(probe, "run_steps", run_steps)
    with pytest.raises(DeploymentError, match=r"by 0\.00[23].*and 0\.001 is allowed"):
        LLM(tiny.save(tmp_path, "llama"), device="cpu", mode="graph", dtype="float32")
    plain, *perturbed = runs
    assert perturbed
    assert all(0 < (logits - plain).abs().max() < 1e-4 for logits in perturbed)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_on_a_cpu_a_model_that_amplifies_rounding_in_one_row_starts(dtype):
    options = {"device": "cpu", "world_size": 2, "enable_lora": True, "max_seq_len": 256}
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype, **options) as llm:
        assert (llm.report.mode, llm.report.verified) == ("graph", True)


def test_experts_may_swap_on_a_tie_and_nowhere_else(tmp_path):
    model = tiny.model("mixtral", torch.bfloat16, **tiny.GROUPED)
    for layer in model.model.layers:  # Two experts' scores differ by less than bfloat16 can show.
        gate = layer.mlp.gate.weight.data
        gate[1], gate[1, 0] = gate[0], gate[0, 0] * (1 + 2**-5)
    model.save_pretrained(tmp_path)
    loaded = planted_faults.Loaded(tmp_path)
    errors, fixed_limit = loaded.row_errors()
    assert loaded.verify() < fixed_limit / 4 < fixed_limit < errors.max()

    def routing(**changes):
        def plant(planting):
            for name, change in changes.items():
                planting.setting(planting.nodes("route"), name, change)

        return planted_faults.planted(plant, loaded.program, in_plan=False)

    with routing(logits=lambda x: x.roll(1, 1)), pytest.raises(DeploymentError, match="choices of experts differ"):
        loaded.verify()
    with routing(scale=lambda scale: 1.2 * scale), pytest.raises(DeploymentError, match="verification failed"):
        loaded.verify()
    loaded.program.close()


class Largest(TorchDispatchMode):
    """The size of the largest float32 tensor that an op makes."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if torch.is_tensor(result) and result.dtype == torch.float32 and not result._is_view():
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize("kind", ["floats", "int4", "int8"])
@pytest.mark.parametrize("op", ["gated_linear", "expert_linear", "embedding"])
def test_a_matrix_is_widened_a_few_rows_at_a_time(monkeypatch, op, kind):
    monkeypatch.setattr(float32_matrix, "_WIDENED_AT_ONCE", 7 * 64)
    torch.manual_seed(0)
    shape = (3, 40, 64) if op == "expert_linear" else (40, 64)
    device = some_gpu().device
    if kind == "floats":
        matrix = held = torch.randn(shape).to(device, torch.bfloat16)
    else:
        codes = torch.randint(-8, 8, shape).to(torch.int8)
        zeros = torch.randint(-2, 2, (*shape[:-1], 2)).short()
        matrix = QuantizedWeight(kind, codes, torch.rand(*shape[:-1], 2).half() / 8, torch.randperm(64) // 32, zeros)
        matrix, held = matrix.to(device), GpuQuantizedWeight.pack(matrix, device)
    x = torch.randn(2, 64, device=device)
    ids = torch.tensor([[2, 0], [1, 2]], device=device)
    name, operands = {
        "gated_linear": ("weight", {"x": x, "bias": torch.randn(40, device=device), "activation": "silu"}),
        "expert_linear": ("weight", {"x": x, "ids": ids}),
        "embedding": ("table", {"ids": ids[:, :1], "first": 2}),
    }[op]
    with Largest() as largest:
        actual = ops.OPS[op](**operands, **{name: float32_matrix.Float32Matrix(held, held.shape, torch.float32)})
    torch.testing.assert_close(actual, ops.OPS[op](**operands, **{name: matrix}).float())
    assert largest.size <= 7 * 64


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int4", "enable_lora": True, "kv_cache_config": {"dtype": "int8"}},
        pytest.param({"dtype": "float16"}, marks=pytest.mark.heavy),
        pytest.param({"dtype": "float32", "kv_cache_config": {"dtype": "int8"}}, marks=pytest.mark.heavy),
        pytest.param({"quantize": "int8", "enable_lora": True, "world_size": 2}, marks=pytest.mark.heavy),
    ],
    ids=str,
)
def test_every_narrow_type_is_verified_and_again_from_the_cache(tmp_path, options):
    folder = tiny.save(tmp_path / "model", "llama", torch.bfloat16)
    for origin in ("capture", "cache"):
        with (
            gpus_or_emulation(options.get("world_size", 1)),
            LLM(folder, cache_dir=tmp_path / "cache", cache_max_gb=1, **SMALL | options) as llm,
        ):
            assert llm.report.origin == origin
            assert_verified(llm.report)


@pytest.mark.parametrize("model", ["llama", "hybrid"])
def test_a_released_artifact_is_verified_from_its_float32_logits(model):
    with LLM(DATA / f"artifacts/format-1-{model}", enable_lora=True, **SMALL) as llm:
        assert (llm.report.origin, llm.report.weight_dtype) == ("artifact", "bfloat16")
        assert_verified(llm.report)


def test_float32_weights_in_a_bfloat16_artifact_from_a_cpu(tmp_path, monkeypatch):
    """The GPU rounds the matrix among them, and its stored logits know nothing of that."""
    file = tiny.save(tmp_path / "model", "llama", torch.bfloat16) / "model.safetensors"
    weights = load_file(file)
    for name in ("model.norm.weight", "model.layers.0.mlp.down_proj.weight"):
        weights[name] = weights[name].float() * 1.003
    save_file(weights, file, {"format": "pt"})
    with LLM(file.parent, **ON_CPU) as llm:
        artifact = llm.save(tmp_path / "artifact")
    with LLM(artifact, **SMALL) as llm:
        assert_verified(llm.report)
    monkeypatch.setattr(baselines, "_MAX_UNROUNDED_BYTES", 1000)
    with LLM(artifact, **SMALL) as llm:
        assert llm.report.float32_logprob_error > 1e-3


def test_images_are_verified_in_float32_too(tmp_path, monkeypatch):
    folder = tiny_vision.save(tmp_path, "llava", torch.bfloat16)
    with LLM(folder, **SMALL) as llm:
        assert llm.report.takes_images
        assert_verified(llm.report)

    def amend(media, step, real=MultimodalInputs.add_to_step):
        real(media, step)
        step.embeddings = None if step.embeddings is None else step.embeddings * 1.02

    monkeypatch.setattr(MultimodalInputs, "add_to_step", amend)
    with pytest.raises(DeploymentError, match=r"with an image, verification failed.* 0\.001 is allowed"):
        LLM(folder, **SMALL)


def test_tf32_stays_off_until_the_last_thread_has_left():
    switch = torch.backends.cudnn.conv
    assert switch.fp32_precision == "tf32"
    with ieee_convolutions:
        with ieee_convolutions:
            assert switch.fp32_precision == "ieee"
        assert switch.fp32_precision == "ieee"
    assert switch.fp32_precision == "tf32"


def test_a_module_that_amplifies_rounding_keeps_its_cache_unless_that_is_wrong(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, "llama", torch.bfloat16)
    options = {"device": "cuda", "mode": "transformers"}

    def strict(logits, expected, precision, real=probe.compare):
        """A tiny model has no sensitive token, so the first comparison is made to fail as at one."""
        return real(logits + (precision != torch.float32) * torch.arange(logits.shape[1]), expected, precision)

    monkeypatch.setattr(probe, "compare", strict)
    with LLM(folder, **options) as llm:
        assert (llm.report.uses_module_cache, llm.report.module_cache_fault) == (True, None)
        assert_verified(llm.report)

    def call(program, slot, start, *args, real=ModuleProgram._call, **kwargs):
        return real(program, slot, start, *args, **kwargs) * (1.002 if start else 1)

    monkeypatch.setattr(ModuleProgram, "_call", call)
    with LLM(folder, **options) as llm:
        assert not llm.report.uses_module_cache
        assert "0.001 is allowed" in llm.report.module_cache_fault


class GpuOnlyPackage(ModuleType):
    """Each kernel raises, as fla's do on a CPU."""

    def __getattr__(self, name):
        def kernel(*args, **kwargs):
            raise RuntimeError(f"{name} needs a GPU")

        if name.startswith("__"):
            raise AttributeError(name)
        return self if name in ("ops", "triton", "gated_delta_rule", "ssd_combined") else kernel


@zoo_models.needs_state_functions
@pytest.mark.parametrize("model_type", ["qwen3_next", pytest.param("mamba2", marks=pytest.mark.heavy)])
def test_gpu_kernels_that_transformers_has_bound_do_not_cost_graph_mode(tmp_path, monkeypatch, model_type):
    with torch.no_grad():
        zoo_models.save_checkpoint(model_type, tmp_path)
    module = tiny.reference(tmp_path)
    for package in ("fla", "causal_conv1d", "mamba_ssm"):
        monkeypatch.setitem(sys.modules, package, GpuOnlyPackage(package))
    # Newer releases keep these kernels off the CPU by this table. Without it they behave as the older ones.
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    file = type(module).__module__
    with pytest.warns(RuntimeWarning, match="found in sys.modules"):
        imported_again = runpy.run_module(file, run_name=file)
    bound = ("causal_conv1d_", "mamba2_", "torch_chunk", "torch_recurrent")
    for name, member in imported_again.items():
        if name.startswith(bound) and not name.endswith("_forward"):  # Those only call the others.
            monkeypatch.setattr(sys.modules[file], name, member)

    with LLM(tmp_path, skip_tokenizer_init=True, **ON_CPU) as llm:
        assert llm.report.max_logprob_error < 1e-3
    with pytest.raises(RuntimeError, match="needs a GPU"):  # They are bound, and are still there for other callers.
        tiny.logits_of(module, [1, 2, 3])

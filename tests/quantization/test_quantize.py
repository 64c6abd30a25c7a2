"""Quantizing at load, and the 8-bit KV cache."""

import pytest
import torch

from autodeploy import LLM, CheckpointError, DeploymentError, OptionError
from autodeploy.graph import probe
from autodeploy.quantization.quantize import quantized
from autodeploy.quantization.quantized_weight import QuantizedWeight
from tests.support import tiny
from tests.support.served_weights import with_served_weights

WIDE = {"hidden_size": 96, "intermediate_size": 128, "max_position_embeddings": 100}
EXPERTS = WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2}


def error_of(matrix, approximation):
    return float((matrix - approximation).norm() / matrix.norm())


def test_int4_is_closer_than_rounding_to_the_peak_as_q4_0_does():
    matrix = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))
    groups = matrix.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
    plain = ((groups / scales).round().clamp(max=7) * scales).view_as(matrix)
    weight = quantized(matrix, "int4")
    assert error_of(matrix, weight.dequantize()) < 0.96 * error_of(matrix, plain)
    assert sum(x.nbytes for name, x in weight.stored().items() if name != "groups") == matrix.numel() * 18 // 32


@pytest.mark.parametrize(("kind", "bound"), [("int4", 0.1), ("int8", 0.007)])
def test_ragged_shapes_zeros_and_the_stored_form(kind, bound):
    matrix = torch.randn(3, 5, 77, generator=torch.Generator().manual_seed(0))
    matrix[1, 2] = 0
    weight = quantized(matrix, kind)
    assert error_of(matrix, weight.dequantize()) < bound
    assert not weight.dequantize()[1, 2].any()
    assert QuantizedWeight.from_stored(kind, weight.stored(), False).dequantize().equal(weight.dequantize())


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e9])
def test_a_weight_that_no_scale_holds_is_an_error(value):
    with pytest.raises(CheckpointError, match="too large to quantize"):
        quantized(torch.ones(2, 32).index_fill(1, torch.tensor([3]), value), "int4")


@pytest.mark.parametrize(
    ("family", "fields", "kind", "ranks"),
    [
        ("llama", WIDE, "int8", 1),
        ("gpt2", {"hidden_size": 96, "max_position_embeddings": 100}, "int4", 1),
        ("mixtral", EXPERTS, "int4", 1),
        ("phi3", WIDE, "int4", 2),
    ],
)
def test_answers_are_those_of_the_dequantized_model(tmp_path, family, fields, kind, ranks):
    folder = tiny.save(tmp_path, family, **fields)
    with LLM(folder, quantize=kind, dtype="float32", world_size=ranks) as llm:
        module = with_served_weights(llm, folder)
        kinds = llm._source.quant_types
        for result in tiny.generate(llm, tiny.prompts(3, 50), max_tokens=6, logprobs=3):
            tiny.assert_follows(module, result, 1e-3)
        assert (llm.report.quantization, llm.report.pytorch_ops) == (kind, {})
        assert llm.report.memory["weights"] < 4 * module.num_parameters() * 0.45
    assert kinds[next(iter(module.state_dict()))] == "int8"  # The embeddings.
    assert {kinds[name] for name in kinds if ".mlp." in name} == {kind}
    assert not any(name.endswith("gate.weight") for name in kinds)


def test_the_report_gives_the_error_against_the_float_model(checkpoint, reference):
    errors = {}
    for kind in ("int8", "int4"):
        with LLM(checkpoint, quantize=kind) as llm:
            (prompt,) = tiny.prompts(60)
            ours = tiny.generate(llm, prompt, max_tokens=1, return_context_logits=True).context_logits
            errors[kind] = float(
                (ours.log_softmax(-1) - tiny.logits_of(reference, prompt).log_softmax(-1)).abs().mean()
            )
            assert llm.report.quantization_error["mean_logprob_error"] == pytest.approx(errors[kind], rel=0.3)
            assert "kl_divergence" in str(llm.report)
    assert 4 * errors["int8"] < errors["int4"]


def test_an_8_bit_cache_is_smaller_and_stays_close(checkpoint, reference, llm):
    with LLM(checkpoint, kv_cache_config={"dtype": "int8"}) as narrow:
        for result in tiny.generate(narrow, tiny.prompts(3, 90), max_tokens=8, logprobs=3):
            tiny.assert_follows(reference, result, 0.05, same_tokens=False)
    sizes = [x.report.memory["kv_cache"] / x.report.kv_cache_tokens for x in (narrow, llm)]
    assert sizes[0] < 0.3 * sizes[1]
    assert 0 < narrow.report.quantization_error["mean_logprob_error"] < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "gptq"}, "needs a GPTQ checkpoint"),
        ({"quantize": "int3"}, "'int8', 'int4' or 'gptq'"),
        ({"quantize": "int8", "mode": "transformers"}, "cannot honour quantize"),
        ({"kv_cache_config": {"dtype": "int8"}, "mode": "transformers"}, "cannot honour kv_cache_config.dtype"),
    ],
)
def test_what_cannot_work_is_rejected(checkpoint, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(checkpoint, **options)


def test_logits_that_turn_nan_once_inputs_are_rounded_are_refused(checkpoint, monkeypatch):
    real = probe.run_program
    monkeypatch.setattr(probe, "run_program", lambda *args: real(*args).index_fill(0, torch.tensor(2), torch.nan))
    with pytest.raises(DeploymentError, match="not finite"):
        LLM(checkpoint, quantize="int8", mode="graph")

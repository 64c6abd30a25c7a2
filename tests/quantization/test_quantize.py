"""Quantizing at load, and the 8-bit KV cache."""

import pydoc_data.topics
import random
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from autodeploy import LLM, CheckpointError, DeploymentError, OptionError
from autodeploy.backends.cpu.program import CpuProgram
from autodeploy.cli.main import main
from autodeploy.factories import weight_source
from autodeploy.loader import calibration
from autodeploy.ops.constants import Constants
from autodeploy.plan import Node
from autodeploy.quantization.gptq import InputStatistics, quantized_with_feedback
from autodeploy.quantization.levels import LEVELS, codes_near, levels_of
from autodeploy.quantization.quantize import input_scales_for, quantized, round_groups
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


def test_the_levels_are_those_that_artifacts_hold_and_each_value_gets_a_near_one():
    assert LEVELS == (-34, -28, -22, -17, -13, -9, -6, -3, 0, 3, 6, 9, 13, 17, 22, 28)
    assert tuple(levels_of(torch.arange(-8.0, 8)).tolist()) == LEVELS
    values = torch.linspace(-200, 200, 40001)
    least = (values[:, None] - torch.tensor(LEVELS)).abs().amin(1)
    assert ((levels_of(codes_near(values)) - values).abs() - least).max() < 2 * 0.4


def test_levels_take_no_zeros():
    weight = quantized(torch.ones(2, 32), "int4_nl")
    with pytest.raises(ValueError, match="cannot have zeros"):
        replace(weight, zeros=torch.zeros(2, 1, dtype=torch.int16))


def test_the_levels_leave_less_error_than_even_steps():
    matrix = torch.randn(64, 1024, generator=torch.Generator().manual_seed(0))
    even, uneven = (error_of(matrix, quantized(matrix, kind).dequantize()) for kind in ("int4", "int4_nl"))
    assert uneven**2 < 0.88 * even**2


@pytest.mark.parametrize(("kind", "bound"), [("int4", 0.1), ("int4_nl", 0.08), ("int8", 0.007)])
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
    assert {kinds[name] for name in kinds if ".mlp." in name} == {"int4_nl" if kind == "int4" else kind}
    assert not any(name.endswith("gate.weight") for name in kinds)


def scored(llm, reference, prompt):
    """The logprobs of the engine and of the float model, at each position."""
    ours = tiny.generate(llm, prompt, max_tokens=1, return_context_logits=True).context_logits
    return ours.log_softmax(-1), tiny.logits_of(reference, prompt).log_softmax(-1)


def divergence(ours, theirs):
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())


def test_the_report_gives_the_error_against_the_float_model(checkpoint, reference):
    errors = {}
    for kind in ("int8", "int4"):
        with LLM(checkpoint, quantize=kind) as llm:
            ours, theirs = scored(llm, reference, tiny.prompts(60)[0])
            errors[kind] = float((ours - theirs).abs().mean())
            assert llm.report.quantization_error["mean_logprob_error"] == pytest.approx(errors[kind], rel=0.3)
            assert "kl_divergence" in str(llm.report)
    assert 4 * errors["int8"] < errors["int4"]


@pytest.mark.parametrize("value", [-torch.inf, torch.nan])
def test_one_logit_that_rounded_activations_ruin_fails_the_start(checkpoint, monkeypatch, value):
    forward = CpuProgram.forward

    def ruined(program, step, *args, exact=False, **options):
        logits = forward(program, step, *args, exact=exact, **options)
        if not exact:
            logits[-1:, 7] = value
        return logits

    monkeypatch.setattr(CpuProgram, "forward", ruined)
    with pytest.raises(DeploymentError, match="some logits are not finite"):
        LLM(checkpoint, quantize="int8", mode="graph")


def test_the_options_for_the_tokenizer_do_not_change_the_weights(checkpoint, tmp_path):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    errors = []
    for options in ({"skip_tokenizer_init": True}, {"tokenizer": tmp_path}):
        with LLM(checkpoint, quantize="int4", **options) as llm:
            errors.append(llm.report.quantization_error)
    assert errors[0] == errors[1]


@pytest.mark.heavy
@pytest.mark.parametrize("text", [None, "Some words. " * 999], ids=["plain", "calibrated"])
def test_replicas_quantize_alike_with_a_tokenizer_object(checkpoint, text):
    with LLM(
        checkpoint, tokenizer=tiny.tokenizer(), quantize="int4", calibration_text=text, data_parallel_size=2
    ) as llm:
        results = tiny.generate(llm, tiny.prompts(20) * 8, max_tokens=4, logprobs=2)
    assert all(result.outputs == results[0].outputs for result in results)


def uneven_inputs(tokens, depth, seed):
    """Inputs that are correlated, and of which a few are far louder than the rest."""
    mixing = torch.randn(depth // 4, depth, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(tokens, depth // 4, generator=generator) @ mixing + torch.randn(tokens, depth, generator=generator)
    x[:, ::29] *= 10
    return x


def test_input_scales_and_then_error_feedback_each_lower_the_error_on_other_inputs():
    matrix = torch.randn(40, 300, generator=torch.Generator().manual_seed(1))
    seen = uneven_inputs(2000, 300, seed=2)
    unseen = uneven_inputs(500, 300, seed=3)
    weights = [
        quantized(matrix, "int4_nl"),
        quantized(matrix, "int4_nl", input_scales=input_scales_for(seen.square().mean(0))),
        quantized_with_feedback(matrix, InputStatistics(seen), round_groups),
    ]
    plain, scaled, fed_back = (error_of(unseen @ matrix.T, unseen @ x.dequantize().T) for x in weights)
    assert scaled < 0.7 * plain
    assert fed_back < 0.7 * scaled


def test_input_scales_follow_their_inputs_and_keep_matrices_apart():
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(6, 70, generator=generator)
    weight = quantized(matrix, "int4", input_scales=input_scales_for(torch.rand(70, generator=generator) ** 8))
    index = torch.randperm(70, generator=generator)[:50]
    assert weight.select(1, index).dequantize().equal(weight.dequantize()[:, index])
    blocks, order = weight.select(1, index).in_blocks()
    assert blocks.dequantize()[:, order >= 0].equal(weight.dequantize()[:, index[order[order >= 0]]])
    assert QuantizedWeight.from_stored("int4", weight.stored(), False).dequantize().equal(weight.dequantize())

    weights = {"a": weight, "b": weight, "plain": quantized(matrix, "int4")}
    constants = Constants({}, weights.__getitem__, quant_types=dict.fromkeys(weights, "int4"))

    def joined(*names):
        parts = [Node("weight", (6, 70), name=name) for name in names]
        return constants.quantized(Node("aten.cat.default", (12, 70), tensors=parts, dim=0))

    assert joined("a", "b").dequantize().equal(weight.dequantize().repeat(2, 1))
    assert joined("a", "plain") is None


def test_inputs_that_are_all_zero_need_no_special_care():
    matrix = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    weight = quantized_with_feedback(matrix, InputStatistics(torch.zeros(9, 64)), round_groups)
    assert error_of(matrix, weight.dequantize()) < 0.1


def test_a_calibrated_model_is_closer_on_such_text_and_is_saved_as_it_is_served(checkpoint, reference, tmp_path):
    rng = random.Random(0)
    words = ["red", "green", "and", "blue", "or", "grey"]
    text = " ".join(rng.choices(words, k=5000))
    prompt = tiny.tokenizer().encode(" ".join(rng.choices(words, k=25)))
    with LLM(checkpoint, quantize="int4") as llm:
        plain = divergence(*scored(llm, reference, prompt))
    with LLM(checkpoint, quantize="int4", calibration_text=text, cache_dir=tmp_path / "cache", cache_max_gb=1) as llm:
        ours, theirs = scored(llm, reference, prompt)
        llm.save(tmp_path / "artifact")
    assert divergence(ours, theirs) < 0.7 * plain
    assert not (tmp_path / "cache").exists()
    with LLM(tmp_path / "artifact") as llm:
        assert scored(llm, reference, prompt)[0].equal(ours)
    with pytest.raises(OptionError, match="needs a checkpoint in floats"):
        LLM(tmp_path / "artifact", quantize="int4", calibration_text=text)


@pytest.mark.heavy
@pytest.mark.parametrize("encoding", [None, "utf-16"], ids=["written by the model", "from a file"])
def test_build_calibrates(checkpoint, tmp_path, encoding):
    files = []
    if encoding:
        files = [str(tmp_path / "text.txt")]
        (tmp_path / "text.txt").write_text("Grüße, and more text.\r\n" * 999, encoding)
    build = ["build", str(checkpoint), "--quantize", "int4", "-o"]
    assert (
        main([*build, str(tmp_path / "plain")]) == main([*build, str(tmp_path / "fitted"), "--calibrate", *files]) == 0
    )
    plain, fitted = ((tmp_path / name / "weights-00000.safetensors").read_bytes() for name in ("plain", "fitted"))
    assert plain != fitted
    assert len(plain) == len(fitted)


@pytest.mark.heavy
def test_on_real_weights_the_report_predicts_the_loss_on_other_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with LLM(name, quantize="int4") as llm:
        prompt = llm.tokenizer.encode(pydoc_data.topics.topics["execmodel"])[:512]
        measured = divergence(*scored(llm, tiny.reference(name), prompt))
    assert measured < 0.15
    assert llm.report.quantization_error["kl_divergence"] == pytest.approx(measured, rel=0.4)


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
        ({"quantize": "int8", "calibration_text": "x"}, 'calibration_text needs quantize="int4"'),
        ({"quantize": "int4", "calibration_text": "Too short."}, r"has \d+ tokens, and needs at least"),
        ({"quantize": "int3"}, "'int8', 'int4' or 'gptq'"),
        ({"quantize": "int8", "mode": "transformers"}, "cannot honour quantize"),
        ({"kv_cache_config": {"dtype": "int8"}, "mode": "transformers"}, "cannot honour kv_cache_config.dtype"),
    ],
)
def test_what_cannot_work_is_rejected(checkpoint, options, message):
    with pytest.raises(OptionError, match=message):
        LLM(checkpoint, **options)


def test_logits_that_turn_nan_once_inputs_are_rounded_are_refused(checkpoint, monkeypatch):
    def forward(program, step, real=CpuProgram.forward, **options):
        logits = real(program, step, **options)
        return logits if options.get("exact") else logits.index_fill(0, torch.tensor(0), torch.nan)

    monkeypatch.setattr(CpuProgram, "forward", forward)
    with pytest.raises(DeploymentError, match="not finite"):
        LLM(checkpoint, quantize="int8", mode="graph")


def test_a_large_matrix_is_quantized_in_parts_to_the_same_weights(checkpoint, monkeypatch):
    def served():
        with LLM(checkpoint, quantize="int4") as llm:
            return {name: llm._source.read(name).dequantize() for name in llm._source.quant_types}

    monkeypatch.setenv("AD_CACHE_MAX_GB", "0")
    whole = served()
    monkeypatch.setattr(weight_source, "_QUANTIZED_AT_ONCE", 1500)
    assert min(weight.numel() for weight in whole.values()) > 1500
    torch.testing.assert_close(served(), whole, rtol=0, atol=0)


def test_a_large_model_runs_on_the_short_sample(checkpoint, monkeypatch):
    def sample():
        with LLM(checkpoint, quantize="int4") as llm:
            return llm.tokenizer.decode(llm._source.exported.graph.sample["token_ids"])

    monkeypatch.setenv("AD_CACHE_MAX_GB", "0")
    assert "and by 14 April" in sample()
    monkeypatch.setattr(calibration, "_LARGE_MODEL_WEIGHTS", 1000)
    assert "and soon it had" in sample()

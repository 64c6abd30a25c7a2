"""Capture, the passes and verification: for their effect, and for keeping the model's meaning."""

import json
from collections import Counter

import pytest
import torch
from torch import nn

from autodeploy import LLM, DeploymentError, LlmArgs, ModelFactory, ModelFactoryRegistry
from autodeploy.backends.cpu import select
from autodeploy.backends.program import Limits
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.core.step_input import StepInput
from autodeploy.graph import passes
from autodeploy.graph.export.capture import capture
from autodeploy.graph.rewrite import rule
from autodeploy.loader.load import load_model
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan
from tests.support import tiny
from tests.support.toy_model import TWISTS, Toy

GATED = {"fuse_gate_up": 2, "fuse_rope_cache": 2, "fuse_add_norm": 4}
EXPECTED_MATCHES = {
    **dict.fromkeys(("llama", "llama3", "mistral", "qwen2", "qwen3", "gemma2"), GATED | {"fuse_qkv": 2}),
    **dict.fromkeys(("phi3", "phi3-longrope"), GATED),
    "gpt2": {"fuse_activation": 2, "fuse_add_norm": 5},
}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_families_match_transformers_in_a_chunked_batch(family, tmp_path):
    with LLM(tiny.save(tmp_path, family), max_num_tokens=29) as llm:
        results = tiny.generate(llm, tiny.prompts(1, 70, 31, 100), max_tokens=6, logprobs=tiny.VOCAB)
    assert (llm.report.mode, llm.report.verified) == ("graph", True)
    assert llm.report.max_logprob_error < 1e-4
    if family in EXPECTED_MATCHES:
        assert llm.report.matches.items() >= EXPECTED_MATCHES[family].items()
        assert (llm.report.pytorch_ops, llm.report.kernels) == ({}, select.select_library().name)
    for result in results:
        tiny.assert_follows(tiny.reference(tmp_path), result, 1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_stay_in_16_bits_and_give_float32_answers(dtype, tmp_path):
    with LLM(tiny.save(tmp_path, "gemma2", dtype), dtype="float32") as llm:
        (result,) = tiny.generate(llm, tiny.prompts(40), max_tokens=6, logprobs=tiny.VOCAB)
    assert (llm.report.weight_dtype, llm.report.kv_cache_dtype) == (str(dtype).removeprefix("torch."), "float32")
    tiny.assert_follows(tiny.reference(tmp_path), result, 1e-4)


def test_a_16_bit_dtype_rounds_a_float32_checkpoint(checkpoint, llm):
    with LLM(checkpoint, dtype=torch.bfloat16) as narrow:
        (result,) = tiny.generate(narrow, tiny.prompts(20), max_tokens=4, logprobs=0)
    assert narrow.report.memory["weights"] < 0.65 * llm.report.memory["weights"]
    rounded = tiny.reference(checkpoint)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16().float()
    tiny.assert_follows(rounded, result, 0.01)


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({"compile_backend": "torch-simple"}, "linear"),
        ({"attn_backend": "torch"}, "paged_attention"),
        ({"transforms": {name: {"enabled": False} for name in passes.OPTIONAL}}, None),
    ],
    ids=["torch-simple", "torch attention", "no fusion"],
)
def test_other_lowerings_give_the_same_answers(checkpoint, reference, options, left):
    with LLM(checkpoint, max_num_tokens=16, disable_overlap_scheduler=False, **options) as llm:
        for result in tiny.generate(llm, tiny.prompts(50, 3), max_tokens=5, logprobs=3):
            tiny.assert_follows(reference, result, 1e-3)
    assert left in llm.report.pytorch_ops if left else not any(name.startswith("fuse") for name in llm.report.matches)


def test_without_the_c_kernels_pytorch_runs_with_a_warning(checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(select, "usable_libraries", dict)
    with LLM(checkpoint) as llm:
        assert (llm.report.kernels, llm.report.verified) == ("pytorch", True)
    assert "C kernels are missing" in caplog.text


def test_verification_reaches_past_a_window(tmp_path, monkeypatch):
    @rule
    def drop_window(node, context):
        return node.but(window=None) if node.op == "paged_attention" else None

    monkeypatch.setattr(passes, "PASSES", [*passes.PASSES, drop_window])
    with pytest.raises(DeploymentError, match="verification failed: logprobs differ"):
        LLM(tiny.save(tmp_path, "mistral", sliding_window=256, num_hidden_layers=1), mode="graph")


def test_a_plan_is_plain_data_and_a_llama_layer_is_eight_ops(checkpoint, reference):
    factory = LlmArgs(model=checkpoint).create_factory()
    model = factory.open_model()
    (info,) = factory.get_export_infos(model.module)
    plan = capture(model.module, info.forward, info.embedding)
    tiny.run_passes(plan)
    plan = Plan.from_data(json.loads(json.dumps(plan.to_data())), plan.tensors)
    counts = Counter(node.op for node in plan.runtime_nodes())
    assert [counts[op] for op in ("linear", "gated_linear", "add_norm", "write_cache", "paged_attention")] == [
        7,
        2,
        4,
        2,
        2,
    ]
    program = PyTorchProgram(plan, Constants(plan.tensors, model.read, 64), Limits(8, 1, 8, 64, 1, 32, torch.float32))
    step = StepInput(32)
    step.add([4, 5, 6], 0, [0], 3)
    torch.testing.assert_close(program.forward(step), tiny.logits_of(reference, [4, 5, 6]), atol=1e-4, rtol=0)


def test_a_step_can_bring_its_own_embeddings(checkpoint, reference):
    args = LlmArgs(model=checkpoint)
    step = StepInput(32, embeddings=reference.get_input_embeddings().weight[[99]].detach())
    step.add([4, 0, 6], 0, [0], 3)
    step.embedding_rows.append(1)
    logits = load_model(args, args.create_factory()).program.forward(step)
    torch.testing.assert_close(logits, tiny.logits_of(reference, [4, 99, 6]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("twist", list(TWISTS)[:5])
def test_a_custom_factory_runs_with_ops_that_have_no_kernel(twist):
    with LLM(twist, model_factory="Toy", max_num_tokens=16) as llm:
        results = tiny.generate(llm, [list(range(40)) * 2, [7, 8]], max_tokens=3, return_generation_logits=True)
    module = llm.factory.open_model().module
    for result in results:
        ids = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids[:-1]])
        positions = torch.arange(ids.shape[1]).expand(*([3] if twist == "three axes" else []), 1, -1)
        torch.testing.assert_close(
            result.outputs[0].generation_logits, module(ids, positions)[0][0, -3:], atol=1e-4, rtol=0
        )
    assert "linear" not in llm.report.pytorch_ops
    assert twist != "no kernel" or llm.report.pytorch_ops["aten.mish.default"] == 2


@pytest.mark.parametrize(("rows", "expected"), [(None, 512), (100, 100)])
def test_the_smallest_factory_gets_a_length_and_is_held_to_its_table_of_positions(rows, expected):
    @ModelFactoryRegistry.register("Smallest")
    class Smallest(ModelFactory):
        def _build_model(self, device):
            toy = Toy(lambda x, positions: x + toy.places(positions))
            toy.places = nn.Embedding(rows or self.max_seq_len, 16)
            return toy

        def _load_checkpoint(self, model, device):
            pass

    with LLM("any", model_factory="Smallest") as llm:
        assert llm.generate([1] * (expected - 2)).outputs[0].length == 2


@pytest.mark.parametrize("twist", list(TWISTS)[5:])
def test_mixing_tokens_is_rejected_even_when_too_faint_for_verification(twist):
    with pytest.raises(DeploymentError, match=r"mixes tokens|depends on the length|branches on the values"):
        LLM(twist, model_factory="Toy", mode="graph")

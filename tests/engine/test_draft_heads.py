"""MTP layers and EAGLE-3 heads. A broken one still gives right answers, so these tests look at the drafts too."""

import json
import shutil
import time
from dataclasses import asdict
from typing import ClassVar

import pytest
import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from autodeploy import (
    LLM,
    CheckpointError,
    EagleDecodingConfig,
    GuidedDecodingParams,
    LlmArgs,
    MTPDecodingConfig,
    OptionError,
    platforms,
)
from autodeploy.engine.sequence import Sequence
from autodeploy.engine.structured_output.grammar import GrammarMatcher
from autodeploy.graph import hidden_states
from tests.engine.test_spec_decode import CASES, answers, speculating, totals
from tests.support import draft_heads, tiny, tiny_vision
from tests.support.draft_heads import (
    DEPTH,
    EAGLE3,
    Eagle3Reference,
    draft_logit_errors,
    draft_rows,
    drafting,
    eagle3,
    needs_mtp,
    save_with_mtp,
)
from tests.support.gpu.emulated_gpu import gpus_or_emulation
from tests.support.gpu.engines import count_replays
from tests.support.gpu.fake_gpu import slow, some_gpu
from tests.support.mock_hub import mock_hub

heavy = pytest.mark.heavy
TARGET = EAGLE3 / "target"
MTP = MTPDecodingConfig(max_draft_len=DEPTH)
NO_TOKENIZER = {"skip_tokenizer_init": True}
# Prompts are cut into chunks, and the cache is too small for all sequences at once.
TIGHT = {"max_num_tokens": 24, "max_batch_size": 4, "kv_cache_config": {"max_tokens": 192}}
LENGTHS = [1, 31, 33, 64, 70]


def with_heavy(quick, others):
    return [quick, *(pytest.param(other, marks=heavy) for other in others if other != quick)]


def assert_drafts_follow(llm, reference, tolerance=1e-4, lengths=LENGTHS, **params):
    """Also where the prefix cache has the text's blocks from a prompt that went on differently. Returns the stats."""
    text = reference.token_ids
    tiny.generate(llm, [[*text[:border], text[border] ^ 1, 0] for border in (32, 64)], max_tokens=1)
    assert draft_logit_errors(llm, reference, lengths, **params).max() < tolerance
    steps = llm.get_stats(0)
    drafts = [step["specDecodingStats"] for step in steps]
    assert 0 < sum(each["numAcceptedTokens"] for each in drafts) < sum(each["numDraftTokens"] for each in drafts)
    return steps


def edited(folder, copy, **fields):
    shutil.copytree(folder, copy)
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | fields))
    return copy


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """A checkpoint like Qwen3.5's, and the reference of its MTP layer."""
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, save_with_mtp(folder, "qwen3_5_text")


@pytest.fixture(scope="module")
def with_mtp(hybrid):
    with drafting(hybrid[0], MTP, **TIGHT) as llm:
        yield llm


@pytest.mark.parametrize("name", with_heavy("llama", ["qwen3", "windowed"]))
def test_an_eagle3_head_gives_the_logits_of_speculators(name):
    with drafting(TARGET, eagle3(EAGLE3 / name), **TIGHT | NO_TOKENIZER) as llm:
        steps = assert_drafts_follow(llm, Eagle3Reference(name))
        assert not llm.head.program.pytorch_ops
        assert not llm.report.pytorch_ops
        assert "EAGLE-3 head" in llm.report.speculation
    assert any(step["inflightBatchingStats"]["numPausedRequests"] for step in steps)
    assert steps[-1]["kvCacheStats"]["reusedBlocks"]


@needs_mtp
def test_the_mtp_layer_of_a_hybrid_gives_the_logits_of_transformers(with_mtp, hybrid):
    assert_drafts_follow(with_mtp, hybrid[1])
    assert not with_mtp.head.program.pytorch_ops
    layer_bytes = sum(
        weight.nbytes for key, weight in load_file(hybrid[0] / "model.safetensors").items() if "mtp" in key
    )
    assert with_mtp.report.memory["draft_weights"] < layer_bytes + 4 * tiny.VOCAB * 32  # The embeddings are shared.


@heavy
@needs_mtp
@pytest.mark.parametrize("family", [name for name in draft_heads.MTP_FAMILIES if name != "qwen3_5_text"])
def test_mtp_layers_as_others_publish_them(family, tmp_path):
    reference = save_with_mtp(tmp_path, family)
    with drafting(tmp_path, MTP, **TIGHT) as llm:
        assert_drafts_follow(llm, reference)
        assert not llm.head.program.pytorch_ops


@heavy
@needs_mtp
def test_the_mtp_layer_of_a_vision_language_model(tmp_path):
    tiny_vision.save(tmp_path, "qwen3_5", num_hidden_layers=3, layer_types=draft_heads.HYBRID["layer_types"])
    model = AutoModelForImageTextToText.from_pretrained(tmp_path, attn_implementation="eager")
    reference = draft_heads.split_off_mtp(tmp_path, model, draft_heads.UNDER_MTP, "mtp_num_hidden_layers")
    prompt = tiny_vision.chat(tiny_vision.make_image(0), "What?")
    with drafting(tmp_path, MTP) as llm:
        assert_drafts_follow(llm, reference)
        (result,) = tiny.generate(llm, [prompt], max_tokens=12, logprobs=2)
        assert totals(llm)[0]
    tiny_vision.Reference(tmp_path).assert_same(prompt, result)


@heavy
def test_blocks_that_were_filled_without_drafts_serve_later_drafts():
    reference = Eagle3Reference("llama")
    text = reference.token_ids
    with drafting(TARGET, eagle3(EAGLE3 / "llama", max_concurrency=1), **NO_TOKENIZER) as llm:
        llm.embed([text[:50]])
        tiny.generate(llm, [text[:75], text[:3]], max_tokens=3)
        assert totals(llm) == (0, 0)
        assert draft_logit_errors(llm, reference, [80]).max() < 1e-4
        assert llm.get_stats(0)[-1]["kvCacheStats"]["reusedBlocks"] == 2


@heavy
@needs_mtp
def test_a_sequence_whose_bitmasks_are_late_leaves_no_gap(with_mtp, hybrid, monkeypatch):
    held = []
    hold = Sequence.hold
    compute = GrammarMatcher.compute_bitmask

    def compute_slowly(self):
        time.sleep(0.01)
        compute(self)
        self.grammar.mask_seconds = 1.0

    monkeypatch.setattr(Sequence, "hold", lambda self: (held.append(self), hold(self)))
    monkeypatch.setattr(GrammarMatcher, "compute_bitmask", compute_slowly)
    grammar = GuidedDecodingParams(regex="[!-~]*")
    errors = draft_logit_errors(with_mtp, hybrid[1], [40, 70], cache_salt="late", guided_decoding=grammar)
    assert errors.max() < 1e-4
    assert len(held) > 10


@heavy
@needs_mtp
def test_answers_are_those_of_plain_decoding_to_the_bit(with_mtp, hybrid):
    with LLM(hybrid[0]) as plain:
        for params in CASES.values():
            assert answers(with_mtp, **params) == answers(plain, **params)
            assert totals(with_mtp)[0]


@heavy
@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "kv_cache_config": {"dtype": "int8"}}], ids=str)
def test_giving_hidden_states_changes_no_logit(options):
    def outputs(llm):
        prompts = [[token % 48 for token in prompt] for prompt in tiny.prompts(1, 70, 33)]
        return [asdict(result.outputs[0]) for result in tiny.generate(llm, prompts, max_tokens=40, logprobs=3)]

    with LLM(TARGET, **NO_TOKENIZER | options) as plain:
        expected = outputs(plain)
    with drafting(TARGET, eagle3(EAGLE3 / "qwen3"), **NO_TOKENIZER | options) as llm:
        assert outputs(llm) == expected
        assert totals(llm)[1]


def save_counting_eagle3(folder):
    """A head that is always right about `save_counting_model`, and that knows only the odd tokens."""
    layers = json.loads((EAGLE3 / "llama" / "config.json").read_text())["transformer_layer_config"]
    fields = {"transformer_layer_config": layers | {"vocab_size": 32}, "norm_before_residual": False}
    edited(EAGLE3 / "llama", folder, draft_vocab_size=16, eagle_aux_hidden_state_layer_ids=[0, 1, 2], **fields)
    weights = load_file(folder / "model.safetensors")
    weights = {key: torch.full_like(weight, weight.ndim == 1) for key, weight in weights.items() if "t2d" not in key}
    same = torch.eye(32)
    following = same.roll(2, 0)
    weights["embed_tokens.weight"] = same.clone()
    weights["fc.weight"] = following.repeat(1, 3) / 3
    # The MLP moves the state on by one token. A norm makes its only entry the square root of 32.
    weights["layers.0.mlp.gate_proj.weight"] = 10 * same
    weights["layers.0.mlp.up_proj.weight"] = same.clone()
    weights["layers.0.mlp.down_proj.weight"] = (following - same) / 320
    weights["lm_head.weight"] = same[1::2].clone()
    weights["d2t"] = torch.arange(16) + 1
    save_file(weights, folder / "model.safetensors")
    return folder


def assert_every_draft_is_accepted(llm):
    (result,) = tiny.generate(llm, [[1, 3]], max_tokens=41)
    assert result.outputs[0].token_ids == [(5 + 2 * index) % 32 for index in range(41)]
    assert totals(llm) == (30, 30)  # Ten steps of four tokens.
    tiny.generate(llm, [[1] * 40, [7], [9, 9]], max_tokens=41, temperature=0.3, seed=0)
    drafted, accepted = totals(llm)
    assert accepted > 0.95 * drafted > 60


@pytest.mark.parametrize("device", with_heavy("cpu", ["cuda"]))
def test_a_head_that_is_rigged_to_be_right_has_every_draft_accepted(device, tmp_path):
    draft_heads.save_counting_model(tmp_path / "target")
    config = eagle3(save_counting_eagle3(tmp_path / "head"))
    with gpus_or_emulation(), speculating(tmp_path / "target", config, device=device, **NO_TOKENIZER) as llm:
        assert_every_draft_is_accepted(llm)
        tiny.generate(llm, [[0, 2]], max_tokens=60)  # It cannot say even tokens, so it is soon left out.
        drafted, accepted = totals(llm)
        assert accepted == 0 < drafted < 3 * 58


def save_counting_mtp(parent):
    """`save_counting_model`, with an MTP layer that is always right. It reads the hidden state, and not the token."""
    model = draft_heads.save_counting_model(parent / "model", num_layers=1)
    folder = edited(parent / "model", parent / "with mtp", num_nextn_predict_layers=1)
    layer = {f"mtp.layers.0.{key}": weight.clone() for key, weight in model.model.layers[0].state_dict().items()}
    layer |= {f"mtp.{name}.weight": torch.ones(32) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    layer["mtp.fc.weight"] = torch.cat([torch.zeros(32, 32), torch.eye(32).roll(2, 0)], dim=1)
    save_file(load_file(folder / "model.safetensors") | layer, folder / "model.safetensors")
    return folder


@heavy
@needs_mtp
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_rigged_mtp_layer_is_always_right_also_after_a_sleep(device, tmp_path):
    config = {"decoding_type": "MTP", "num_nextn_predict_layers": 3}
    with gpus_or_emulation(), speculating(save_counting_mtp(tmp_path), config, device=device, **NO_TOKENIZER) as llm:
        assert_every_draft_is_accepted(llm)
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights({"lm_head.weight": torch.eye(32).roll(4, 0)})
        llm.update_weights({"lm_head.weight": torch.eye(32).roll(2, 0)})  # The layer shares this matrix.
        assert_every_draft_is_accepted(llm)


@needs_mtp
@pytest.mark.parametrize("device", [slow("cuda")])
def test_a_head_runs_on_the_triton_kernels_in_cuda_graphs(device, tmp_path, monkeypatch):
    gpu = some_gpu()
    monkeypatch.setattr(platforms, "open_gpu", lambda *_: gpu)
    replays = count_replays(monkeypatch, gpu)
    options = {"device": device, "max_num_tokens": 8, "max_batch_size": 4} | NO_TOKENIZER
    with speculating(save_counting_mtp(tmp_path), MTP, **options) as llm:
        replays.clear()
        (result,) = tiny.generate(llm, [[1, 3]], max_tokens=9)
        assert totals(llm) == (6, 6)
    assert result.outputs[0].token_ids == list(range(5, 23, 2))
    assert replays == [2, 2, 1, 1, 4, 4, 1, 1, 4]  # The prompt, and twice the head's three steps and the target's one.


@heavy
@needs_mtp
@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), ("cuda", 1), ("cuda", 2)])
def test_ranks_and_the_cuda_lowering(device, ranks, hybrid):
    options = TIGHT | NO_TOKENIZER | {"device": device, "world_size": ranks}
    with gpus_or_emulation(ranks):
        with drafting(hybrid[0], MTP, **options) as llm:
            assert_drafts_follow(llm, hybrid[1], 1e-3, [31, 70])
        with drafting(TARGET, eagle3(EAGLE3 / "qwen3"), **options) as llm:
            assert_drafts_follow(llm, Eagle3Reference("qwen3"), 1e-3, [31, 70])


@heavy
@needs_mtp
@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 0.05), ({"device": "cuda"}, 0.05), ({"device": "cuda", "quantize": "int8"}, 0.1)]
)
def test_16_bits(options, tolerance, tmp_path):
    """Logits are about 1 in size. The reference neither rounds nor quantizes."""
    reference = save_with_mtp(tmp_path, "qwen3_5_text", torch.bfloat16)
    with gpus_or_emulation(), drafting(tmp_path, MTP, **TIGHT | options) as llm:
        assert draft_logit_errors(llm, reference, [31, 70]).median() < tolerance


@heavy
@needs_mtp
@pytest.mark.parametrize("quantizes_mtp", [True, False])
def test_a_checkpoint_that_came_quantized(quantizes_mtp, tmp_path):
    reference = save_with_mtp(tmp_path / "floats", "glm4_moe")
    quantization = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    folder = edited(tmp_path / "floats", tmp_path / "fp8", quantization_config=quantization)
    weights = load_file(folder / "model.safetensors")
    for key, weight in list(weights.items()):
        if ".mlp." in key and "_proj" in key and (quantizes_mtp or "layers.2." not in key):
            weights[key] = (weight * 256).to(torch.float8_e4m3fn)
            weights[f"{key}_scale_inv"] = torch.full((1, 1), 1 / 256)
    save_file(weights, folder / "model.safetensors")
    with drafting(folder, MTP) as llm:
        assert draft_logit_errors(llm, reference, [31]).median() < 0.05
        assert bool(llm.head.source.quant_types) == quantizes_mtp


@heavy
@needs_mtp
def test_the_compile_cache_and_artifacts(hybrid, tmp_path, monkeypatch):
    folder, reference = hybrid
    cached = {"cache_dir": tmp_path / "cache", "cache_max_gb": 1}
    with LLM(folder, **cached) as llm:
        artifact = llm.save(tmp_path / "artifact")
    with drafting(folder, MTP, **cached) as llm:
        assert llm.head.report.origin == "capture"
    with monkeypatch.context() as patch:
        patch.delattr("autodeploy.graph.export.capture.capture")
        patch.delattr("autodeploy.graph.probe.run_reference")
        with drafting(folder, MTP, **cached) as llm:
            assert llm.report.origin == llm.head.report.origin == "cache"
            assert_drafts_follow(llm, reference)
    with pytest.raises(OptionError, match=r"not from an artifact.*speculative_model"):
        LLM(artifact, speculative_config=MTP)
    with drafting(artifact, MTPDecodingConfig(speculative_model=folder, max_draft_len=DEPTH)) as llm:
        assert_drafts_follow(llm, reference)


@heavy
def test_an_artifact_takes_a_head_and_layers_under_upstreams_numbers(tmp_path):
    with LLM(TARGET, **NO_TOKENIZER) as llm:
        artifact = llm.save(tmp_path / "artifact")
    head = edited(EAGLE3 / "windowed", tmp_path / "head", eagle_aux_hidden_state_layer_ids=[2, 3])
    with drafting(artifact, eagle3(head, eagle3_layers_to_capture={6, 0}), **NO_TOKENIZER) as llm:
        assert_drafts_follow(llm, Eagle3Reference("windowed"))


@heavy
@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt2", "olmo2", "phi3-longrope"])
def test_hidden_states_of_other_kinds_of_layer_pass_verification(family, tmp_path):
    """Also, the head's blocks outlast the target's window: its drafts do not depend on who has used them since."""
    target = tiny.save(tmp_path / "target", family, num_hidden_layers=3)
    layers = {"model_type": "llama", "vocab_size": tiny.VOCAB} | tiny.GROUPED | {"num_hidden_layers": 1}
    fields = {"transformer_layer_config": layers, "draft_vocab_size": tiny.VOCAB}
    head = edited(EAGLE3 / "llama", tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 1, 3], **fields)
    with drafting(target, eagle3(head), skip_loading_weights=True, max_num_tokens=24) as llm:
        text = tiny.prompts(140)[0]
        alone = {(position, depth): row for position, depth, row in draft_rows(llm, text, [90])}
        rows = draft_rows(llm, text, [1, 20, 90], cache_salt="crowd")
    # LongRoPE computes its last short position with both sets of frequencies, and either state may start a draft.
    crowded = [(alone.get((position, depth)), row) for position, depth, row in rows if position != 127]
    pairs = [(first, row) for first, row in crowded if first is not None]
    assert len(pairs) > 20
    assert all(first.equal(row) for first, row in pairs)


@heavy
def test_the_state_of_another_layer_fails_verification(monkeypatch):
    add_outputs = hidden_states.add_outputs

    def off_by_one(plan, layer_ids):
        add_outputs(plan, [layer_id + (layer_id == 5) for layer_id in layer_ids])

    monkeypatch.setattr(hidden_states, "add_outputs", off_by_one)
    with pytest.raises(OptionError, match="verification failed: its hidden state 5 differs"):
        LLM(TARGET, speculative_config=eagle3(EAGLE3 / "llama"), **NO_TOKENIZER)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"speculators_model_type": "dflash"}, {}, "of the type 'dflash'"),
        ({"speculators_model_type": None}, {}, "not in the format of the speculators library"),
        ({"target_hidden_size": 64}, {}, "hidden_size is 64, and the target's is 32"),
        ({"transformer_layer_config": {"hidden_size": 32, "vocab_size": 50}}, {}, "vocab_size is 50"),
        ({"transformer_layer_config": {"model_type": "llama9"}}, {}, "cannot use the transformer_layer_config"),
        ({"transformer_layer_config": {"partial_rotary_factor": 0.25}}, {}, "partial_rotary_factor"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4, 9]}, {}, r"states \[2, 4, 9\].*target's 8 layers"),
        ({}, {"eagle3_layers_to_capture": [1, 2]}, r"eagle3_layers_to_capture is \[1, 2\], but it needs 3"),
        ({"draft_vocab_size": "many"}, {}, "config.json.*draft_vocab_size"),
        ({"draft_vocab_size": 21}, {}, r"lm_head.weight has the shape \[20, 32\]"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(fields, options, message, tmp_path):
    head = edited(EAGLE3 / "llama", tmp_path / "head", **fields)
    with pytest.raises((OptionError, CheckpointError), match=f'decoding_type="Eagle3" cannot draft for.*{message}'):
        LLM(TARGET, speculative_config=eagle3(head, **options), **NO_TOKENIZER)


@needs_mtp
@pytest.mark.parametrize(
    ("count", "indexed_key", "message", "downloads_weights"),
    [
        (None, None, "names no MTP layer", False),
        (0, None, "has no MTP layer", False),
        (1, None, "holds no MTP weights", True),
        (1, "lm_head.weight", "holds no MTP weights", False),
        (1, "model.mtp_layers.0.mixer.weight", "does not know the layout.*mtp_layers.0.mixer", False),
    ],
)
def test_a_checkpoint_without_a_known_mtp_layer_is_refused(
    count, indexed_key, message, downloads_weights, tmp_path, monkeypatch
):
    folder = edited(TARGET, tmp_path / "hub" / "model", num_nextn_predict_layers=count)
    if indexed_key:
        index = {"weight_map": {indexed_key: "model.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with mock_hub(tmp_path / "hub", tmp_path / "cache", monkeypatch) as hub:
        with pytest.raises((OptionError, CheckpointError), match=f'decoding_type="MTP" cannot draft for.*{message}'):
            LLM("owner/model", speculative_config=MTP, **NO_TOKENIZER)
        assert ("model.safetensors" in hub.downloads) == downloads_weights


class UpstreamsEagleConfig(BaseModel):
    decoding_type: ClassVar[str] = "Eagle"
    speculative_model_dir: str
    eagle3_one_model: bool = True
    eagle3_layers_to_capture: set[int] | None = None


@pytest.mark.parametrize(
    ("stated", "meant"),
    [
        (MTPDecodingConfig(num_nextn_predict_layers=2, relaxed_topk=1), {"decoding_type": "MTP", "max_draft_len": 2}),
        ({"decoding_type": "MTP", "use_mtp_vanilla": False, "mtp_eagle_one_model": True}, {"decoding_type": "MTP"}),
        (EagleDecodingConfig(speculative_model_dir="m"), {"decoding_type": "Eagle3", "speculative_model": "m"}),
        (
            UpstreamsEagleConfig(speculative_model_dir="m", eagle3_one_model=False, eagle3_layers_to_capture={3}),
            {"decoding_type": "Eagle3", "speculative_model": "m", "eagle3_layers_to_capture": [3]},
        ),
    ],
)
def test_upstreams_spellings_are_obeyed_and_reach_other_ranks(stated, meant):
    args = LlmArgs.from_data(LlmArgs(model="x", speculative_config=stated).to_data())
    assert args.speculative_config.model_dump(exclude_unset=True) == meant


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"decoding_type": "Eagle3"}, "needs speculative_model"),
        (eagle3("m", eagle_choices=[[0], [1]]), "eagle_choices is not supported, as a draft is one chain"),
        ({"decoding_type": "MTP", "use_relaxed_acceptance_for_thinking": True}, "only if the target samples it"),
        ({"decoding_type": "MTP", "use_mtp_vanilla": True}, "use_mtp_vanilla is not supported"),
        ({"decoding_type": "MTP", "eagle3_layers_to_capture": [1]}, 'needs decoding_type="Eagle3"'),
        ({"decoding_type": "MTP", "max_cache_tokens": 64}, 'needs decoding_type="DraftTarget"'),
    ],
)
def test_options_that_cannot_be_obeyed_are_refused(config, message):
    with pytest.raises(OptionError, match=message):
        LlmArgs(model="x", speculative_config=config)

"""In a model with both windowed and full layers, the windowed ones free their pages, and no answer changes."""

import pytest
import torch

from autodeploy import LLM, platforms
from autodeploy.core.layer_groups import LayerGroups
from autodeploy.core.step_input import StepInput
from tests.engine.test_spec_decode import CASES, NGRAM, answers, drafted_by, speculating, totals
from tests.support import tiny, zoo_models
from tests.support.gpu.fake_gpu import slow, some_gpu

heavy = pytest.mark.heavy
LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"]}
SMALL = {"max_num_tokens": 32, "kv_cache_config": {"max_tokens": 192}}


@pytest.mark.parametrize(
    ("num_layers", "period", "sizes"),
    [(24, 2, [12, 12]), (34, 6, [5, 5, 5, 5, 5, 5, 4]), (62, 6, [10, 11, 11, 11, 11, 8]), (48, 4, [12] * 4)],
)
def test_layers_are_divided_with_little_waste(num_layers, period, sizes):
    windows = [128 if (layer + 1) % period else None for layer in range(num_layers)]
    groups = LayerGroups.choose(windows, 512)
    assert [groups.of_layers.count(group) for group in range(groups.count)] == sizes
    assert [group == 0 for group in groups.of_layers] == [window is None for window in windows]


@pytest.mark.parametrize("windows", [[], [None, None], [8, 16], [None, None, None, 8]], ids=str)
def test_layers_of_one_kind_or_that_divide_badly_have_no_groups(windows):
    assert LayerGroups.choose(windows, 512) is None


def test_a_step_gets_slots_and_a_block_table_for_each_group():
    step = StepInput(4)
    step.add([0] * 3, 3, [7, 9], 1)
    step.pages.extend([7, 2, 9, 5])
    step.add([0], 1, [10], 1)  # As padding is: a whole block.
    spread = LayerGroups([0, 1], 8, 8).spread(step)
    assert spread.block_table.tolist() == [7, 9, 20, 2, 5, 21]
    assert spread.block_table_starts.tolist() == [0, 2, 3, 5]
    assert spread.slots.tolist() == [31, 36, 37, 81, 11, 20, 21, 85]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("mixed"), "gemma2", **LAYERS)


@pytest.fixture(scope="module")
def plain(mixed):
    """Every layer keeps every block."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LayerGroups, "choose", lambda *_: None)
        llm = LLM(mixed, mode="graph", max_batch_size=7)
    with llm:
        assert llm.report.window is None
        yield llm


def assert_long_sequences_fit_a_small_cache(llm, plain):
    assert (llm.report.kv_cache_tokens, llm.args.max_seq_len, llm.report.window) == (192, 384, 9)
    for prompts, max_tokens in ((tiny.prompts(350), 34), (tiny.prompts(60, 150, 31, 64, 5) * 2, 100)):
        options = {"max_tokens": max_tokens, "logprobs": 1, **CASES["seeded"]}
        assert answers(llm, prompts, **options) == answers(plain, prompts, **options)
    steps = llm.get_stats(0)
    assert any(step["inflightBatchingStats"]["numPausedRequests"] for step in steps)
    assert steps[-1]["kvCacheStats"]["usedNumBlocks"] == 0


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"disable_overlap_scheduler": False}, marks=heavy)],
    ids=["plain", "overlap"],
)
def test_sequences_outgrow_the_cache_and_reuse_their_prefixes(mixed, plain, options):
    with LLM(mixed, **SMALL | options) as llm:
        assert_long_sequences_fit_a_small_cache(llm, plain)
        first = tiny.generate(llm, tiny.prompts(250, seed=1)[0], max_tokens=50)
        second = tiny.generate(llm, first.prompt_token_ids + first.outputs[0].token_ids, max_tokens=9, logprobs=3)
    assert second.cached_tokens == 288
    assert llm.report.memory["kv_cache"] * plain.report.kv_cache_tokens == plain.report.memory["kv_cache"] * 192
    tiny.assert_follows(tiny.reference(mixed), second, 1e-3)


# As in the larger Gemma 4 models, the full layer has fewer and larger heads, which take half of the bytes.
UNEQUAL = LAYERS | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 9}
UNEQUAL |= {"head_dim": 32, "global_head_dim": 64, "num_key_value_heads": 4, "num_global_key_value_heads": 1}
UNEQUAL |= {"num_attention_heads": 4, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}


@pytest.fixture(scope="module")
def unequal(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("unequal"), "gemma4_text", **UNEQUAL)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """It has short convolutions too."""
    folder = tmp_path_factory.mktemp("hybrid")
    with torch.no_grad():
        zoo_models.save_checkpoint("inkling_text", folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("unequal", {}),
        pytest.param("unequal", {"dtype": "bfloat16"}, marks=heavy),
        pytest.param("unequal", {"kv_cache_config": {"dtype": "int8"}}, marks=heavy),
        pytest.param("unequal", {"compile_backend": "torch-simple"}, marks=heavy),
        pytest.param("hybrid", {}, marks=heavy),
    ],
    ids=str,
)
def test_layers_of_other_shapes_and_recurrent_ones_change_no_answer(model, options, request, monkeypatch):
    cache = options.get("kv_cache_config", {})
    options = options | {"mode": "graph", "max_num_tokens": 32, "max_batch_size": 4}
    (first,) = tiny.prompts(200, seed=1)
    prompts = [first, *tiny.prompts(60, 150, 31, 5)]

    def run(**more):
        with LLM(request.getfixturevalue(model), **options | more) as llm:
            results = tiny.generate(llm, prompts, max_tokens=30, logprobs=1)
            tiny.generate(llm, first, max_tokens=1)
            results.append(tiny.generate(llm, [*first, 7], max_tokens=9, logprobs=1))
        assert results[-1].cached_tokens == 192
        return llm.report.window, [result.outputs[0] for result in results]

    window, found = run(kv_cache_config=cache | {"max_tokens": 192})
    monkeypatch.setattr(LayerGroups, "choose", lambda *_: None)
    no_window, expected = run()
    assert (bool(window), no_window) == (True, None)
    for one, other in zip(found, expected, strict=True):
        assert one.token_ids == other.token_ids
        tolerance = 1e-4 if "compile_backend" in options else 0
        assert tiny.chosen_logprobs(one) == pytest.approx(tiny.chosen_logprobs(other), abs=tolerance, rel=0)


@heavy
@pytest.mark.parametrize("drafts", ["NGram", "DraftTarget"])
def test_drafts(mixed, plain, drafts):
    with speculating(mixed, NGRAM if drafts == "NGram" else drafted_by(mixed), **SMALL) as llm:
        assert_long_sequences_fit_a_small_cache(llm, plain)
        assert answers(llm, **CASES["penalties"]) == answers(plain, **CASES["penalties"])
        drafted, accepted = totals(llm)
    assert 0 < accepted < drafted


@heavy
@pytest.mark.parametrize(
    "options", [{"world_size": 2}, {"attn_backend": "torch"}, {"compile_backend": "torch-simple"}], ids=str
)
def test_other_ways_to_run(mixed, options):
    with LLM(mixed, **SMALL | options) as llm:
        results = tiny.generate(llm, tiny.prompts(330, 20, 100), max_tokens=40, logprobs=3)
    for result in results:
        tiny.assert_follows(tiny.reference(mixed), result, 1e-3)


@pytest.mark.parametrize("device", [slow("cuda")])
@pytest.mark.parametrize("family", ["gemma2", "gemma4_text"])
def test_cuda_graphs(device, family, tmp_path, monkeypatch):
    gpu = some_gpu()
    monkeypatch.setattr(platforms, "open_gpu", lambda *_: gpu)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    if family == "gemma4_text":
        sizes |= UNEQUAL
    checkpoint = tiny.save(tmp_path, family, **sizes)
    with LLM(checkpoint, device=device, max_batch_size=4, **SMALL) as llm:
        results = tiny.generate(llm, tiny.prompts(220, 3, 30), max_tokens=6, logprobs=3)
    assert llm.report.window
    for result in results:
        tiny.assert_follows(tiny.reference(checkpoint), result, 1e-3)

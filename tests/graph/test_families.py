"""What each family gains beyond the right tokens, and the masks and near ties that a short probe cannot judge."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.bloom import modeling_bloom
from transformers.models.falcon import modeling_falcon
from transformers.models.llama import modeling_llama

from autodeploy import LLM, DeploymentError
from autodeploy.graph import passes
from autodeploy.graph.export.capture import capture
from autodeploy.graph.rewrite import rule
from autodeploy.loader.verification import moe_routing
from autodeploy.plan import CacheSpec, Node
from tests.support import tiny, zoo_models
from tests.support.plans import nodes_of, plan_of


def test_latent_attention_caches_one_narrow_head_and_a_grouped_router_is_one_op(tmp_path):
    zoo_models.build("deepseek_v3", tmp_path)
    plan = plan_of(tmp_path)
    assert plan.caches == [CacheSpec(heads=1, key_dim=16 + 8, value_dim=16)] * 2
    (router,) = nodes_of(plan, "route")
    assert [router[name] for name in ("scoring", "groups", "group_best", "scale")] == ["sigmoid", 2, 2, 2.5]
    assert not [node for node in plan.runtime_nodes() if "." in node.op]


def test_layers_that_share_keys_and_values_share_a_cache(tmp_path):
    zoo_models.build("gemma4_text", tmp_path)
    plan = plan_of(tmp_path)
    assert [node["cache"]["index"] for node in nodes_of(plan, "paged_attention")] == [0, 1, 0, 1]
    assert (len(plan.caches), len(nodes_of(plan, "write_cache")), plan.window) == (2, 2, None)


def test_llama_4_gets_chunks_longer_than_any_probe_and_only_its_routed_experts(tmp_path):
    sizes = {"intermediate_size_mlp": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "floor_scale": 8}
    tiny.save(tmp_path, "llama4_text", attention_chunk_size=300, no_rope_layers=[1, 0], head_dim=12, **sizes)
    plan = plan_of(tmp_path)
    assert [(node["window"], node["chunked"]) for node in nodes_of(plan, "paged_attention")] == [
        (300, True),
        (None, False),
    ]
    assert [node["ids"].width for node in nodes_of(plan, "expert_linear")] == [2] * 4
    with LLM(tmp_path, mode="graph", max_num_tokens=130) as llm:
        for result in tiny.generate(llm, tiny.prompts(297, 20), max_tokens=8, logprobs=3):
            tiny.assert_follows(tiny.reference(tmp_path), result, 1e-3)


@pytest.mark.skipif(
    not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS"), reason="Falcon has no graph in this transformers"
)
def test_alibi_that_a_model_writes_into_its_mask_unless_it_is_rounded(tmp_path, monkeypatch):
    tiny.model("falcon", **tiny.SIZES, alibi=True).save_pretrained(tmp_path)
    with pytest.raises(DeploymentError, match="mask is not"):  # Its bias is in bfloat16, which shows past 256 tokens.
        plan_of(tmp_path)
    monkeypatch.setattr(modeling_falcon, "build_alibi_tensor", modeling_bloom.build_alibi_tensor)
    with LLM(tmp_path, mode="graph", skip_tokenizer_init=True, max_num_tokens=50) as llm:
        for result in tiny.generate(llm, tiny.prompts(130, 3), max_tokens=4, logprobs=3):
            tiny.assert_follows(tiny.reference(tmp_path), result, 1e-3)


def test_sequences_share_a_small_cache_once_their_blocks_leave_the_window(tmp_path):
    with LLM(tiny.save(tmp_path, "mistral"), kv_cache_config={"max_tokens": 224}, max_seq_len=224) as llm:
        results = tiny.generate(llm, tiny.prompts(3, 20, 9), max_tokens=200, logprobs=0)
        steps = llm.get_stats()
    assert len(steps) == 200  # Nobody waited, though the three outgrow the cache.
    for result in results:
        tiny.assert_follows(tiny.reference(tmp_path), result, 1e-3)


@zoo_models.needs_state_functions
def test_a_hybrid_model_survives_preemption_and_reused_slots(tmp_path):
    zoo_models.build("bamba", tmp_path)
    options = {"max_batch_size": 3, "max_num_tokens": 16, "max_seq_len": 128, "disable_overlap_scheduler": False}
    options["kv_cache_config"] = {"max_tokens": 128, "enable_block_reuse": True}
    with LLM(tmp_path, mode="graph", skip_tokenizer_init=True, **options) as llm:
        results = tiny.generate(llm, [*tiny.prompts(30, 25, 31, 1), *tiny.prompts(30)], max_tokens=40, logprobs=0)
        assert sum(step["inflightBatchingStats"]["numPausedRequests"] for step in llm.get_stats())
    assert llm.report.prefix_reuse
    for result in results:
        tiny.assert_follows(tiny.reference(tmp_path), result, 1e-3)


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    model = tiny.model("mixtral", **tiny.GROUPED, num_local_experts=16, num_experts_per_tok=2)
    model.save_pretrained(folder := tmp_path_factory.mktemp("experts"))
    return folder


def sway_routers(monkeypatch, size):
    """Adds a bias to the choice, as rounding would if it is small."""

    @rule
    def sway(node, context):
        context.plan.tensors["sway"] = size * torch.linspace(0, 1, 16)
        return node.but(bias=Node("tensor", (16,), name="sway")) if node.op == "route" else None

    monkeypatch.setattr(passes, "PASSES", [*passes.PASSES, sway])


def test_a_near_tie_between_experts_does_not_fail_verification(experts, monkeypatch):
    sway_routers(monkeypatch, 0.0015)
    options = {"mode": "graph", "skip_tokenizer_init": True, "kv_cache_config": {"dtype": "float16"}}
    with LLM(experts, **options) as llm:
        assert llm.report.max_logprob_error < 0.01
    monkeypatch.setattr(moe_routing, "_SAME_TOKEN", 0)
    with pytest.raises(DeploymentError, match="logprobs differ"):
        LLM(experts, **options)


def test_a_router_that_is_wrong_fails_verification(experts, monkeypatch):
    sway_routers(monkeypatch, 0.1)
    with pytest.raises(DeploymentError, match="choices of experts differ"):
        LLM(experts, mode="graph", skip_tokenizer_init=True, kv_cache_config={"dtype": "float16"})


@pytest.mark.parametrize(
    "factor", [lambda n: max(1, n / 1000), lambda n: (torch.arange(n)[-1] > 10**6) + 1], ids=["length", "counting"]
)
def test_an_attention_function_that_does_more_on_long_sequences_is_rejected(checkpoint, monkeypatch, factor):
    plain = modeling_llama.eager_attention_forward

    def sharper(module, query, key, *args, **kwargs):
        return plain(module, query * factor(key.shape[2]), key, *args, **kwargs)

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharper)
    with pytest.raises(DeploymentError, match="its attention function"):
        plan_of(checkpoint)


@zoo_models.needs_state_functions
def test_a_router_keeps_its_epsilon(tmp_path):
    zoo_models.build("lfm2_moe", tmp_path)
    assert {node["eps"] for node in nodes_of(plan_of(tmp_path), "route")} == {1e-6}


class WrittenOut(nn.Module):
    """Attention with no interface. `edit` takes the scores and the distances from query to key."""

    def __init__(self, edit):
        super().__init__()
        self.edit, self.embed = edit, nn.Embedding(50, 48)

    def forward(self, input_ids, position_ids):
        query, key, value = self.embed(input_ids).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        places = torch.arange(input_ids.shape[1])
        scores = self.edit(query @ key.transpose(2, 3) / 4, places[:, None] - places)
        return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


def attention_of(edit):
    tiny.run_passes(plan := capture(WrittenOut(edit), nn.Module.__call__))
    (node,) = nodes_of(plan, "paged_attention")
    return node["scale"], node["window"], node["slopes"] and plan.tensors[node["slopes"]["name"]].tolist()


def causal(scores, distance):
    return scores.masked_fill(distance < 0, -torch.inf)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda s, d: s + torch.full(d.shape, -torch.inf).triu(1), (0.25, None, None)),
        (lambda s, d: torch.where((d >= 0) & (d < 70_001), 2 * s, -1e9), (0.5, 70_001, None)),
        (lambda s, d: causal(s, d) - d * torch.tensor([0.5, 0.125]).view(2, 1, 1), (0.25, None, [0.5, 0.125])),
    ],
    ids=["triangle", "long window", "alibi"],
)
def test_the_meaning_of_a_mask_is_read_from_its_code(edit, expected):
    assert attention_of(edit) == expected


@pytest.mark.parametrize(
    "edit",
    [
        lambda s, d: s,
        lambda s, d: causal(s, d).masked_fill((d > 5000) & (d % 2 == 1), -torch.inf),
        lambda s, d: causal(s, d).masked_fill(torch.ones(d.shape, dtype=torch.bool).tril(-5000), -torch.inf),
        lambda s, d: causal(s, d) - functional.relu(d - 5000) * 1e-3,
        lambda s, d: causal(s, d).masked_fill((d > 300) & (d < 5000), -torch.inf),
        lambda s, d: causal(s.clamp(max=500), d),
        lambda s, d: causal(s * (1 + (torch.arange(d.shape[0]) > 5000)[:, None]), d),
    ],
    ids=["none", "dilated far back", "band by index", "far penalty", "a gap", "clamped scores", "sharper later on"],
)
def test_a_mask_that_paged_attention_lacks_is_rejected_however_far_out_it_differs(edit):
    with pytest.raises(DeploymentError, match="its attention"):
        attention_of(edit)

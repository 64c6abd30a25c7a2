"""The sharding pass, for its effect and for keeping the model's meaning. Ranks are threads here."""

import mmap
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

from autodeploy import DeploymentError, LlmArgs
from autodeploy.backends.cpu import select
from autodeploy.backends.cpu.program import CpuProgram
from autodeploy.backends.cpu.shm_collectives import ShmCommunicator
from autodeploy.backends.cuda.program import CudaProgram
from autodeploy.backends.pytorch import PyTorchProgram
from autodeploy.core.step_input import StepInput
from autodeploy.factories import OpenModel
from autodeploy.graph import passes
from autodeploy.graph.export.capture import capture
from autodeploy.graph.rewrite import substitute
from autodeploy.graph.sharding.rules import shard_node
from autodeploy.graph.sharding.shard_spec import partition_columns
from autodeploy.graph.sharding.weights import WeightSharder
from autodeploy.ops import COLLECTIVES, dense
from autodeploy.ops.constants import Constants
from autodeploy.plan import Node, Plan, rows
from autodeploy.store import weights
from tests.support import tiny, zoo_models
from tests.support.gpu.fake_gpu import slow, some_gpu
from tests.support.plans import nodes_of
from tests.support.ranks import LIMITS, Captured, ThreadCommunicator, plans_for_ranks, through_json, together

NINE = {"num_attention_heads": 9, "num_key_value_heads": 3, "attention_bias": True, "mlp_bias": True}
LEAST = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY = {
    "nine heads": ("llama", NINE),
    "least llama": ("llama", LEAST | {"num_key_value_heads": 1}),
    "least mixtral": ("mixtral", LEAST | {"num_key_value_heads": 1, "num_local_experts": 3}),
    "least phimoe": ("phimoe", LEAST | {"num_key_value_heads": 1, "num_local_experts": 3}),
}
DENSE = {"embedding": 1, "attention": 2, "mlp": 2, "head": 1}


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    @torch.no_grad()
    def save(name):
        folder = tmp_path_factory.mktemp("model")
        if name in TINY:
            tiny.save(folder, TINY[name][0], **TINY[name][1])
        else:
            zoo_models.save_checkpoint(name, folder)
        return folder

    return save


@pytest.fixture(scope="module")
def captured(saved):
    return cache(lambda name: Captured(saved(name)))


def fusions(split):
    return {name: split.matches[name] for name in passes.OPTIONAL}


def exchanges(size):
    library = select.select_library()
    memory = mmap.mmap(-1, ShmCommunicator.num_bytes(library, size))
    return [ShmCommunicator(library, memory, rank, size) for rank in range(size)]


def assert_right(model, split, threads=1):
    """Native collectives spin while they wait, which is slow for many ranks on few cores."""
    communicator = (exchanges if len(split.plans) == 2 else ThreadCommunicator.group)(len(split.plans))
    program = partial(CpuProgram, library=select.select_library())
    assert max(model.errors(split, program, communicator, replace(LIMITS, threads=threads))) < 1e-4


@pytest.mark.parametrize(
    ("heads", "kv_heads"),
    [
        ([6, 3], [2, 1]),
        ([3, 3, 3], [1] * 3),
        ([2, 1, 3, 3], [1] * 4),
        ([1, 1, 1, 2, 1, 2, 1], [1] * 7),
        ([1] * 11, [1] * 11),
    ],
    ids=lambda counts: str(len(counts)),
)
def test_nine_heads_in_three_groups_go_to_any_number_of_ranks(captured, heads, kv_heads):
    model = captured("nine heads")
    split = model.split(len(heads))
    for plan, own, own_kv in zip(split.plans, heads, kv_heads, strict=True):
        assert [node.width for node in nodes_of(plan, "paged_attention")] == [8 * own] * 2
        assert [spec.heads for spec in plan.caches] == [own_kv] * 2
        assert Counter(node.op for node in nodes_of(plan, *COLLECTIVES)) == {"all_reduce": 5, "all_gather": 1}
    assert (split.sharded, split.replicated, split.vocab_size) == (DENSE, {}, tiny.VOCAB)
    assert fusions(split) == fusions(model.split(1))
    assert max(model.errors(split, PyTorchProgram, ThreadCommunicator.group(len(heads)))) < 1e-4
    assert_right(model, split)


def test_one_rank_has_the_plan_of_the_passes_alone(captured):
    model = captured("nine heads")
    matches, split = tiny.run_passes(plan := through_json(model.plan)), model.split(1)
    assert [own.to_data() for own in split.plans] == [plan.to_data()]
    assert (split.matches, split.sharded, split.replicated) == (matches, {}, {})
    assert plan.weight_bytes(torch.int8) == model.model.module.num_parameters()


def test_two_ranks_share_the_weights_and_keep_the_embedding_tied(captured):
    model = captured("nine heads")
    (whole,), plans = model.split(1).plans, model.split(2).plans
    in_norms = 5 * 72
    assert sum(plan.weight_bytes(torch.int8) for plan in plans) == whole.weight_bytes(torch.int8) + in_norms
    for plan in plans:
        assert plan.weight_bytes(torch.int8) < 0.6 * whole.weight_bytes(torch.int8)
        assert nodes_of(plan, "embedding")[0]["table"] is nodes_of(plan, "linear")[-1]["weight"]


def test_ranks_are_right_without_fusions_and_on_two_threads_each(captured):
    model = captured("nine heads")
    split = model.split(2, skip=passes.OPTIONAL)
    assert not any(nodes_of(plan, "gated_linear", "add_norm") for plan in split.plans)
    assert_right(model, split, threads=2)


MOE = {"embedding": 1, "attention": 2, "experts": 2, "head": 1}
RECURRENT = {"embedding": 1, "convolution": 2, "recurrent": 2, "head": 1}


@pytest.mark.parametrize(
    ("name", "sharded", "replicated", "collectives"),
    [
        ("phi3", DENSE, set(), 6),  # Fused qkv and gate_up.
        ("gpt2", DENSE, {"wpe"}, 6),  # Transposed weights.
        ("gpt_oss", MOE, {"router"}, 6),  # Sinks, and experts with biases.
        ("deepseek_v3", DENSE | {"experts": 1}, {"q_a_proj", "kv_a_proj_with_mqa", "gate"}, 6),
        pytest.param("mamba", RECURRENT, set(), 6, marks=zoo_models.needs_state_functions),
        heavy(
            "qwen3_next",  # The delta rule, and a shared expert with a gate.
            RECURRENT | {"attention": 1, "experts": 3, "mlp": 3},
            {"gate", "shared_expert_gate"},
            8,
        ),
        heavy("cohere", DENSE, set(), 4),  # Attention and the MLP side by side.
        heavy("olmo2", DENSE, {"q_proj", "k_proj"}, 6),  # A norm over all heads.
        heavy("bitnet", DENSE, set(), 10),  # A norm of the whole row inside each block.
        heavy("falcon", DENSE, set(), 4),  # One KV head, in one weight with the queries.
        heavy("bamba", DENSE | {"attention": 1, "convolution": 1, "recurrent": 1}, set(), 7),
        heavy("bloom", DENSE, set(), 6),
        heavy("mamba2", RECURRENT, set(), 4),
        heavy("llama4_text", DENSE | {"attention": 3, "experts": 3, "mlp": 3}, {"router"}, 8),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mechanisms_on_three_ranks(captured, name, sharded, replicated, collectives):
    model = captured(name)
    one, three = model.split(1), model.split(3)
    assert three.sharded == sharded
    assert {key.split(".")[-2] for key in three.replicated} == replicated
    in_whole = sum(three.replicated.values())
    for plan in three.plans:
        assert len(nodes_of(plan, *COLLECTIVES)) == collectives
        assert plan.weight_bytes(torch.int8) - in_whole < 0.5 * (one.plans[0].weight_bytes(torch.int8) - in_whole)
        assert plan.state_bytes <= 0.55 * one.plans[0].state_bytes
        assert not [node for node in plan.runtime_nodes() if "." in node.op]
    assert fusions(three) == fusions(one)
    assert_right(model, three)


@pytest.mark.parametrize(
    "name", ["gpt_oss", *map(heavy, ("deepseek_v3", "qwen3_next", "mamba2", "llama4_text", "bitnet", "falcon"))]
)
def test_more_ranks_than_heads_or_experts(captured, name):
    assert_right(captured(name), captured(name).split(9))


def test_replicated_matrices_are_summed_over_the_layers(captured):
    assert captured("gpt_oss").split(2).replicated == {"model.layers.*.mlp.router.weight": 2 * 8 * 64}


def test_rank_0_has_the_first_experts_under_their_own_ids(captured):
    first, second = (nodes_of(plan, "expert_linear")[0] for plan in captured("gpt_oss").split(2).plans)
    assert (first["ids"]["x"].op, first["bias"]["part"]) == ("route", [0, 0, 4])
    assert (second["ids"].op, second["bias"]["part"]) == ("add", [0, 4, 8])


@pytest.mark.heavy
def test_layers_that_share_keys_and_values_still_do(captured):
    model = captured("gemma4_text")
    split = model.split(3)
    for plan in split.plans:
        assert [node["cache"]["index"] for node in nodes_of(plan, "paged_attention")] == [0, 1, 0, 1]
    assert_right(model, split)


class PaddingSomeIds(torch.nn.Module):
    """As a model does with the ids that stand for an image."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(50, 8)

    def forward(self, input_ids, position_ids):
        return torch.nn.functional.linear(self.embed(input_ids.masked_fill(input_ids == 40, 3)), self.embed.weight)


def test_a_table_is_split_even_where_the_model_computes_the_ids():
    module, communicator, token_ids = PaddingSomeIds(), exchanges(3), [0, 16, 17, 40, 49]
    plans = plans_for_ranks(capture(module, torch.nn.Module.__call__), (), 3).plans
    read, step = OpenModel(module, module.state_dict().__getitem__, torch.float32).read, StepInput(32)
    step.add(token_ids, 0, [0], len(token_ids))

    def run(rank):
        constants = Constants(plans[rank].tensors, read)
        return CpuProgram(
            plans[rank], constants, LIMITS, select.select_library(), communicator=communicator[rank]
        ).forward(step)

    assert [plan.weight_bytes(torch.int8) for plan in plans] == [17 * 8, 17 * 8, 16 * 8]
    for logits in together(communicator, run):
        torch.testing.assert_close(logits, module(torch.tensor(token_ids), None))


def test_ranks_with_different_collectives_are_rejected(captured, monkeypatch):
    def drop_an_all_reduce_on_later_ranks(plan):
        if nodes_of(plan, "embedding")[0]["first"]:
            last = nodes_of(plan, "all_reduce")[-1]
            substitute(plan, {last: last["x"]})
        return 0

    monkeypatch.setattr(passes, "PASSES", [*passes.PASSES, drop_an_all_reduce_on_later_ranks])
    with pytest.raises(DeploymentError, match="ranks would not run the same collectives"):
        captured("nine heads").split(2)


@pytest.mark.parametrize(
    ("width", "ranks", "expected"),
    [(1536, 5, [320, 320, 288, 320, 288]), (50257, 2, [25152, 25105]), (100, 3, [34, 33, 33])],
)
def test_shards_of_columns_are_aligned_where_there_are_enough(width, ranks, expected):
    assert partition_columns(width, ranks).bincount().tolist() == expected


@pytest.mark.parametrize(("y_width", "repeat"), [(1, 24), (4, 6), (6, 1), (3, 2)])
@pytest.mark.parametrize("wanted", [range(6, 18), range(5, 14), [0, 1, 12, 13, 22]], ids=str)
def test_any_columns_of_a_mul_that_broadcasts(y_width, repeat, wanted):
    node = rows("mul", 24, x=rows("x", 24), y=rows("y", y_width), repeat=repeat)
    x, y, shard = (
        torch.randn(2, 24),
        torch.randn(2, y_width),
        shard_node(node, torch.tensor(wanted), WeightSharder(Plan(node))),
    )
    ours = dense.mul(x[:, shard.operands["x"]], y[:, shard.operands["y"]], shard.args["repeat"])
    assert ours.equal(dense.mul(x, y, repeat)[:, wanted])


def test_scattered_rows_are_picked_from_one_read():
    weight, index, reads = torch.randn(64, 3), torch.arange(10, 40, 2), []
    plan = Plan(Node("weight", weight.shape, name="w"))
    part = WeightSharder(plan).select(plan.output, 0, index)
    model = OpenModel(torch.nn.Module(), {"w": weight}.__getitem__, weight.dtype)
    assert Constants(plan.tensors, lambda *args: reads.append(args) or model.read(*args))(part).equal(weight[index])
    assert reads == [("w", (0, 10, 39))]


@pytest.fixture
def elements_read(monkeypatch):
    """By the key in the file."""
    counts = Counter()

    class CountedSlice:
        def __init__(self, key, inner):
            self.key, self.inner, self.get_shape, self.get_dtype = key, inner, inner.get_shape, inner.get_dtype

        def __getitem__(self, index):
            return counted(self.key, self.inner[index])

    def counted(key, tensor):
        counts[key] += tensor.numel()
        return tensor

    @contextmanager
    def counting(*args):
        with safe_open(*args) as file:
            yield SimpleNamespace(
                keys=file.keys,
                get_tensor=lambda key: counted(key, file.get_tensor(key)),
                get_slice=lambda key: CountedSlice(key, file.get_slice(key)),
            )

    monkeypatch.setattr(weights, "safe_open", counting)
    return counts


@pytest.mark.parametrize(
    ("name", "dropped"),
    [("nine heads", 0), ("gpt2", 0), ("gpt_oss", 0), heavy("deepseek_v3", 0), heavy("qwen3_next", 512 + 4)],
)
def test_a_rank_reads_what_it_holds(captured, elements_read, name, dropped):
    """It reads more only where an op comes before the sharding: here, padded taps and rates of decay."""
    model = captured(name)
    for plan in model.split(2).plans:
        elements_read.clear()
        PyTorchProgram(plan, Constants(plan.tensors, model.model.read, 8), LIMITS)
        assert elements_read.total() == plan.weight_bytes(torch.int8) + dropped


def test_experts_that_are_stored_apart_are_read_apart(saved, elements_read):
    model = LlmArgs(model=saved("least mixtral")).create_factory().open_model()
    name = "model.layers.0.mlp.experts.gate_up_proj"
    part = model.read(name, (0, 1, 2))
    assert set(elements_read) == {f"model.layers.0.block_sparse_moe.experts.1.{w}.weight" for w in ("w1", "w3")}
    assert part.equal(model.read(name)[1:2])
    assert model.read(name, (2, 3, 8)).equal(model.read(name)[..., 3:8])


def test_random_weights_are_the_same_whole_or_in_parts(saved):
    model = LlmArgs(model=saved("nine heads"), skip_loading_weights=True).create_factory().open_model()
    assert model.read("lm_head.weight", (1, 5, 9)).equal(model.read("model.embed_tokens.weight")[:, 5:9])


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(("widths", "count"), [([5, 37, 1], 3), ([4099, 8200], 47)], ids=["narrow", "several rounds"])
def test_native_collectives_on_ragged_rows(widths, count, threads):
    """A slot holds 32 blocks of 4096 columns."""
    communicator, library = exchanges(len(widths)), select.select_library()
    tables = [torch.randn(count, width) for width in widths]
    factors = [torch.randn(count, sum(widths)) for _ in widths]
    limits = replace(LIMITS, max_tokens=count, max_logit_rows=count, threads=threads)

    def run(rank):
        ids = Node("token_ids", (-1, 1), torch.int64)
        tensors = {"table": tables[rank], "factor": factors[rank]}
        own, factor = (
            rows("embedding", x.shape[1], table=Node("tensor", x.shape, name=name), ids=ids)
            for name, x in tensors.items()
        )
        gathered = rows("all_gather", factor.width, x=own, widths=widths)
        plan = Plan(rows("all_reduce", factor.width, x=rows("mul", factor.width, x=gathered, y=factor)), tensors)
        program, step = (
            CpuProgram(plan, Constants(tensors), limits, library, communicator=communicator[rank]),
            StepInput(32),
        )
        assert [segment.instructions is not None for segment in program.segments] == [True]
        step.add(range(count), 0, [0, 1], count)
        return [program.forward(step).clone() for _ in range(3)]

    expected = sum(torch.cat(tables, dim=1) * factor for factor in factors)
    assert all(result.equal(expected) for results in together(communicator, run) for result in results)


def test_a_waiting_rank_knows_who_is_absent_and_can_be_released():
    communicator = exchanges(3)
    assert [
        x.tolist() for x in together(communicator, lambda rank: communicator[rank].all_reduce(torch.ones(1, 1)))
    ] == [[[3]]] * 3
    assert communicator[0].absent() == []
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(communicator[rank].all_gather, torch.ones(1, 2), [2, 2, 2]) for rank in (0, 2)]
        deadline = time.monotonic() + 20
        while communicator[0].absent() != [1] and time.monotonic() < deadline:
            time.sleep(0.01)
        absent, has_ended = communicator[0].absent(), [future.done() for future in waiting]
        communicator[0].abort()
        assert (absent, has_ended) == ([1], [False, False])
        assert [future.result(20).shape for future in waiting] == [(1, 6)] * 2


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        slow("least llama", 3),
        ("least mixtral", 2),
        slow("least phimoe", 4),
        slow("deepseek_v3", 3),
        slow("qwen3_next", 3),
    ],
)
def test_the_cuda_lowering_of_ranks(captured, name, ranks):
    model, communicator, turn = captured(name), ThreadCommunicator.group(ranks), threading.Lock()
    (token_ids,), plans = tiny.prompts(5), model.split(ranks).plans
    steps = [StepInput(32), StepInput(32)]
    steps[0].add(token_ids[:4], 0, [0], 1)
    steps[1].add(token_ids[4:], 4, [0], 1)

    def in_turn(function, /, **args):
        with turn:  # Triton's interpreter keeps its state in globals.
            return function(**args)

    def run(rank):
        plan = plans[rank]
        constants = Constants(plan.tensors, model.model.read, LIMITS.max_seq_len)
        program = CudaProgram(plan, constants, LIMITS, some_gpu(), torch.float32, communicator=communicator[rank])
        program.functions = {op: partial(in_turn, function) for op, function in program.functions.items()}
        program.allocate_cache(1)
        return torch.cat([program.forward(step).to("cpu", copy=True) for step in steps])

    (whole,) = model.split(1).plans
    one = PyTorchProgram(whole, Constants(whole.tensors, model.model.read, LIMITS.max_seq_len), LIMITS)
    expected = torch.cat([one.forward(step) for step in steps])
    for logits in together(communicator, run):
        torch.testing.assert_close(logits.log_softmax(1), expected.log_softmax(1), atol=1e-3, rtol=0)

"""No size or index from a plan, an artifact or a step reaches the kernels unchecked. `make sanitize` runs these too."""

import copy
import json
import random
import shutil
from array import array
from functools import partial

import pytest
import torch

from autodeploy import LLM, AutoDeployError, CheckpointError, DeploymentError
from autodeploy.backends.cpu.library import Library, usable_libraries
from autodeploy.backends.cpu.program import CpuProgram
from autodeploy.backends.cpu.select import select_library
from autodeploy.core.step_input import StepInput
from autodeploy.plan import Node
from tests.support.artifacts import RELEASED, edit
from tests.support.op_cases import ATTENTIONS, MATMULS, RECURRENCES, ROW_OPS, Case

CASES = MATMULS | ROW_OPS | ATTENTIONS | RECURRENCES
OPTIONS = {"skip_tokenizer_init": True, "dtype": "float32", "max_batch_size": 3}


def baseline_program(*args):
    return CpuProgram(*args, usable_libraries()["baseline"])


@pytest.fixture
def no_kernel_runs(monkeypatch):
    select_library()  # Its self-test runs once.
    monkeypatch.setattr(Library, "replay", lambda *args: pytest.fail("A kernel ran."))


@pytest.fixture
def artifact(tmp_path):
    return shutil.copytree(RELEASED / "format-1-hybrid", tmp_path / "artifact")


@pytest.mark.parametrize("name", [name for name in CASES if "gather" not in name and " at " not in name])
def test_an_operand_of_another_width_is_rejected(name):
    case = Case()
    output = CASES[name](case)
    for node in (output, output["query"]) if name in ATTENTIONS else (output,):
        for role, x in list(node.args.items()):
            if isinstance(x, Node) and x.shape and role != "logits":
                size = x.shape[-1] + 11
                node.args[role] = case.constant(*x.shape[:-1], size) if x.is_constant else case.input(size)
                with pytest.raises(DeploymentError, match="does not fit"):
                    case.program(baseline_program, output)
                node.args[role] = x
    assert case.program(baseline_program, output).segments


def first(facts, op):
    return next(node for node in facts["graph"]["plan"]["nodes"] if node[0] == op)


def argument(op, **values):
    return lambda facts: first(facts, op)[3].update(values)


def ids_as_floats(facts):
    first(facts, "token_ids")[1:3] = [-1, 32], {"dtype": "float32"}
    first(facts, "overlay")[3]["x"] = {"node": 1}


PLANS = {
    "columns past the row": (argument("columns", start=40, stop=104), "columns"),
    "a norm's group": (argument("norm", group=33), "group"),
    "more experts chosen than exist": (argument("route", count=40), "count"),
    "groups of experts": (argument("route", groups=5), "groups"),
    "a rotation's width": (argument("rope", sin={"node": 4}), "sin"),
    "heads of keys": (argument("attention", kv_heads=3), "does not fit"),
    "a window": (argument("attention", window=-5), "window"),
    "a repeat": (argument("add", repeat=0), "repeat"),
    "an activation": (argument("activate", activation="max_threads"), "activation"),
    "ids as floats": (ids_as_floats, "does not fit its x"),
    "a state": (lambda facts: facts["graph"]["plan"]["states"][0].__setitem__(0, 2), "state"),
    "a constant's shape": (argument("aten.full.default", size=[3]), r"shape \[3\]"),
}


@pytest.mark.parametrize("name", PLANS)
def test_a_damaged_plan_is_rejected(artifact, name, no_kernel_runs):
    edit(artifact, "blueprint.json", PLANS[name][0])
    with pytest.raises(DeploymentError, match=f"({PLANS[name][1]}).*build it again"):
        LLM(artifact, **OPTIONS)


@pytest.mark.parametrize("index", [-1, 128])
def test_a_gather_outside_its_rows_is_rejected(artifact, index, no_kernel_runs):
    edit(artifact, "blueprint.safetensors", lambda tensors: tensors["tensors/d8a5fff43d7f8950"][5].fill_(index))
    with pytest.raises(DeploymentError, match=r"gather.*does not fit its index"):
        LLM(artifact, **OPTIONS, transforms={"fuse_expert_gate": {"enabled": False}})


@pytest.mark.parametrize(
    "change",
    [
        argument("linear", x={"node": 9999}),
        lambda facts: first(facts, "overlay").__setitem__(0, "select_rows"),
        lambda facts: facts["graph"]["probe"]["steps"][0].append([1, 13, 20]),
        lambda facts: facts["graph"]["probe"]["steps"][0].append([1, 3, 3]),
        lambda facts: facts.update(max_positions=-1),
    ],
    ids=["no such node", "an op of a later stage", "probe too long", "empty piece", "positions"],
)
def test_a_damaged_blueprint_is_named(artifact, change):
    edit(artifact, "blueprint.json", change)
    with pytest.raises(CheckpointError, match=r"damaged in blueprint\.json"):
        LLM(artifact, **OPTIONS)


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("groups", lambda x: x + 2**30),
        ("groups", lambda x: x - 1),
        ("groups", lambda x: x.repeat(2)),
        ("scales", lambda x: x[:-1].clone()),
        ("codes", lambda x: x.short()),
    ],
)
def test_damaged_quantized_weights_are_named(artifact, field, change, no_kernel_runs):
    key = f"model.embed_tokens.weight:{field}"
    edit(artifact, "weights-00000.safetensors", lambda tensors: tensors.update({key: change(tensors[key])}))
    with pytest.raises(CheckpointError, match=r"damaged in weights-00000.*embed_tokens"):
        LLM(artifact, **OPTIONS)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("logit_rows", [2, 63]),
        ("logit_rows", [-1]),
        ("slots", [2048] * 63),
        ("slots", [0]),
        ("adapter_slots", [1] * 63),
        ("query_starts", [0, 0, 63]),
        ("query_starts", [0, 3, 64]),
        ("query_starts", [-1, 2, 63]),
        ("context_lengths", [2, 60]),
        ("context_lengths", [3, 65]),
        ("block_table_starts", [-1, 1]),
        ("block_table_starts", [0, 2]),
        ("state_slots", [0]),
        ("embedding_rows", [63]),
    ],
)
def test_a_damaged_step_is_rejected(field, values, no_kernel_runs):
    case = Case()
    step = StepInput(32, embeddings=torch.zeros(1, 8))
    program = case.program(baseline_program, case.attention(1, 1, 8, 8))
    program.embedding_width = 8
    step.add([1, 2, 3], 0, [0], 1)
    step.add(range(60), 0, [1, 2], 1)
    setattr(step, field, array("i", values))
    with pytest.raises(ValueError, match="A step"):
        program.forward(step)


def numbers(value, path=()):
    """Yields each whole number in a JSON value, with the keys that lead to it."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers(item, (*path, key))
    elif type(value) is int:
        yield path, value


def put(facts, original, path, value):
    facts.update(copy.deepcopy(original))
    for key in path[:-1]:
        facts = facts[key]
    facts[path[-1]] = value


@pytest.mark.heavy
@pytest.mark.parametrize("model", ["llama", "hybrid"])
def test_any_changed_number_gives_an_error_or_a_verified_model(tmp_path, model):
    folder = shutil.copytree(RELEASED / f"format-1-{model}", tmp_path / "artifact")
    generator = random.Random(0)
    facts = json.loads((folder / "blueprint.json").read_text())
    rejected = 0
    places = [(path, value) for path, value in numbers(facts) if "token_ids" not in path or not path[-1]]
    for path, value in generator.sample(places, 200):
        wrong = generator.choice([value - 1, value + 1, value // 2, 2 * value, -value, 0, value + 1000])
        print(path, value, wrong)
        edit(folder, "blueprint.json", partial(put, original=facts, path=path, value=wrong))
        try:
            with LLM(folder, **OPTIONS) as llm:
                assert llm.report.verified
        except AutoDeployError:
            rejected += 1
    assert rejected > 100

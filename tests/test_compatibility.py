"""A program that was written against release 0.1.0 still runs. tests/store opens that release's artifacts."""

import json
import pickle
import sys

import pytest

from autodeploy import LLM, SamplingParams
from autodeploy.compat import MOVED_MODULES, RENAMED
from tests.scripts import public_surface
from tests.support import jobs
from tests.support.paths import DATA

RELEASED = json.loads((DATA / "public-0.1.0.json").read_text())


def broken_calls(released, current):
    """The ways in which a call that fitted the released parameters no longer fits, or means something else."""
    faults = []
    by_name = {name: (position, kind, default) for position, (name, kind, default) in enumerate(current)}
    for position, (name, kind, default) in enumerate(released):
        if kind.startswith("VAR_"):
            if kind not in [each for _, each, _ in current]:
                faults.append(f"*{name} is gone")
        elif name not in by_name:
            faults.append(f"{name} is gone")
        elif kind != "KEYWORD_ONLY" and by_name[name][:2] != (position, kind):
            faults.append(f"{name} has moved")
        elif default not in ("required", by_name[name][2]):
            faults.append(f"{name} has another default")
    known = [name for name, _, _ in released]
    return faults + [
        f"{name} is required" for name, _, default in current if name not in known and default == "required"
    ]


@pytest.mark.parametrize(
    ("changed", "faults"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, []),
        (lambda a, c=2, b=1: 0, ["b has moved"]),
        (lambda a, b=2: 0, ["b has another default"]),
        (lambda x, b=1: 0, ["a is gone", "x is required"]),
    ],
)
def test_a_changed_signature_is_noticed(changed, faults):
    released = public_surface.parameters_of(lambda a, b=1: 0)
    assert broken_calls(released, public_surface.parameters_of(changed)) == faults


def test_every_released_name_imports_and_takes_the_same_calls():
    faults = []
    for path, released in RELEASED["names"].items():
        value = public_surface.look_up(path)
        current = public_surface.describe(value)
        if "same_as" in released:
            assert value is public_surface.look_up(released["same_as"]), path
        if "parameters" in released:
            faults += [f"{path}: {fault}" for fault in broken_calls(released["parameters"], current["parameters"])]
        for name, parameters in released.get("members", {}).items():
            if name not in current["members"]:
                faults.append(f"{path}.{name} is gone")
            elif parameters:
                faults += [f"{path}.{name}: {fault}" for fault in broken_calls(parameters, current["members"][name])]
    assert not faults


def test_every_released_flag_op_and_pass_is_there():
    assert not set(RELEASED["flags"]) - set(public_surface.flags())
    assert not set(RELEASED["plan"]) - set(public_surface.ops_and_passes())


def test_every_released_route_field_and_attribute_is_there(checkpoint):
    with LLM(checkpoint) as llm:
        assert not set(RELEASED["attributes"]) - set(public_surface.attributes(llm))
        assert not set(RELEASED["routes"]) - set(public_surface.routes(llm))


def test_an_old_path_is_the_same_module_in_each_form_of_import():
    lines = ["import sys, autodeploy", "assert autodeploy.report.Report is autodeploy.Report"]
    for old, new in MOVED_MODULES.items():
        lines += [f"import {old}, {new}", f"assert {old} is {new} is sys.modules[{old!r}]"]
        lines += [f"assert {new}.__name__ == {new}.__spec__.name == {new!r}"]
    for old, names in RENAMED.items():
        lines += [f"from {old} import {name}" for name in names]
    jobs.succeeds(sys.executable, "-c", "\n".join(lines))


def test_an_object_that_was_pickled_under_its_old_path_loads():
    params = SamplingParams(max_tokens=7, stop=["x"])
    pickled = pickle.dumps(params, protocol=2)
    released = pickled.replace(SamplingParams.__module__.encode(), b"autodeploy.sampling_params")
    assert released != pickled
    assert pickle.loads(released) == params

"""Describes the public names, arguments, flags and routes of whichever `autodeploy` is on the path.

To record a release, run this with that release's checkout on PYTHONPATH, and never again afterwards:

    python tests/scripts/public_surface.py MODEL > tests/data/public-VERSION.json
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import sys

PACKAGES_WITH_ALL = [
    "autodeploy",
    "autodeploy.factories",
    "autodeploy.serve.parsing",
    "autodeploy.serve.responses",
    "autodeploy.shim.openllm",
    "autodeploy.shim.openllm.langchain",
    "autodeploy.shim.stepwise",
    "autodeploy.shim.triton",
    "autodeploy.shim.trtllm",
]
# What the manual and the examples import, and the types that hooks and results hand to users.
OTHER_NAMES = {
    "autodeploy.cli.bench": ["seconds"],
    "autodeploy.cli.main": ["main"],
    "autodeploy.coded": ["Coded"],
    "autodeploy.embedding": ["EmbeddingParams"],
    "autodeploy.errors": ["InvalidRequestError", "NotEnoughMemoryError", "suggestion"],
    "autodeploy.factories.vision": ["Vision"],
    "autodeploy.graph.nodes": ["in_place_of", "to_rows"],
    "autodeploy.graph.passes": ["PASSES"],
    "autodeploy.graph.rewrite": ["rule"],
    "autodeploy.ops": ["OPS"],
    "autodeploy.option_sources": ["merged", "read_yaml", "respelt"],
    "autodeploy.piece": ["Piece"],
    "autodeploy.plan": ["Node", "Plan", "rows"],
    "autodeploy.pooling": ["Pooling"],
    "autodeploy.report": ["RankReport"],
    "autodeploy.shim.trtllm.hooks": ["take_over_command"],
}


def parameters_of(function):
    """For each parameter: its name, its kind, and its default ("required", a literal's repr, or "optional")."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = "optional"
        if parameter.default is parameter.empty and not parameter.kind.name.startswith("VAR_"):
            default = "required"
        elif isinstance(parameter.default, str | int | float | None):
            default = repr(parameter.default)
        described.append([parameter.name, parameter.kind.name, default])
    return described


def members_of(kind):
    """The public members that this project gave a class, each with its parameters if it is a method."""
    members = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("autodeploy"):
            continue
        for name in vars(base):
            is_hook = name in getattr(kind, "__abstractmethods__", ())
            if name.startswith(("_", "model_")) and not is_hook and not name.endswith("__"):
                continue
            member = inspect.getattr_static(kind, name)
            if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
                members[name] = parameters_of(getattr(kind, name))
            elif not name.startswith("_"):
                members[name] = None
    for name in ("__post_init__", "__new__", "__replace__"):
        members.pop(name, None)
    if dataclasses.is_dataclass(kind):
        members |= {field.name: None for field in dataclasses.fields(kind) if not field.name.startswith("_")}
    return members | dict.fromkeys(getattr(kind, "model_fields", ()))


def describe(value):
    if inspect.isclass(value):
        return {"members": members_of(value)}
    if inspect.isfunction(value):
        return {"parameters": parameters_of(value)}
    return {}


def look_up(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def names():
    """Each public name under the path that imports it. A class is also listed under its own module's path."""
    paths = [f"{module}.{name}" for module, own in OTHER_NAMES.items() for name in own]
    for package in PACKAGES_WITH_ALL:
        paths += [f"{package}.{name}" for name in importlib.import_module(package).__all__]
    described = {}
    for path in paths:
        value = look_up(path)
        home = f"{value.__module__}.{value.__name__}" if inspect.isclass(value) else path
        described[path] = {"same_as": home}
        described[home] = describe(value)
    return described


def flags():
    from autodeploy.cli.commands import build_parser

    (commands,) = [action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction)]
    found = []
    for command, parser in commands.choices.items():
        for action in parser._actions:
            found += [f"{command} {flag}" for flag in action.option_strings or [action.dest]]
    return sorted(found)


def routes(llm):
    """Each route, and each field of its body."""
    from autodeploy.serve.app import create_app
    from autodeploy.serve.settings import ServerSettings

    schema = create_app(llm, ServerSettings(served_model_name="model")).openapi()
    found = []
    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            found.append(route := f"{method.upper()} {path}")
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            if "$ref" in body:
                body = schema["components"]["schemas"][body["$ref"].rpartition("/")[2]]
            found += [f"{route} {field}" for field in body.get("properties", ())]
    return sorted(found)


def attributes(llm):
    """Those of live objects, which their classes do not show."""
    result = llm.generate([1, 2, 3], use_tqdm=False)
    objects = {"llm": llm, "llm.input_processor": llm.input_processor, "result": result}
    return sorted(f"{path}.{name}" for path, value in objects.items() for name in dir(value) if name[0] != "_")


def ops_and_passes():
    from autodeploy.graph.passes import PASSES
    from autodeploy.ops import OPS

    found = [f"pass {function.__name__}" for function in PASSES]
    for op, function in OPS.items():
        found += [f"op {op} {name}" for name, kind, _ in parameters_of(function) if not kind.startswith("VAR_")]
    return sorted(found)


if __name__ == "__main__":
    from autodeploy import LLM

    with LLM(sys.argv[1], compile_backend="torch-simple", cache_max_gb=0) as model:
        lists = {"flags": flags(), "routes": routes(model), "attributes": attributes(model), "plan": ops_and_passes()}
    lines = [f"{json.dumps(path)}: {json.dumps(value)}" for path, value in sorted(names().items())]
    print('{"names": {', ",\n".join(lines), "},", json.dumps(lists, indent=0)[1:].strip(), sep="\n")

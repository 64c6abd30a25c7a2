"""`autodeploy serve A B C` and `autodeploy serve --models FILE`: works out the options of each model."""

import argparse
import json
from collections import Counter
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import yaml

import autodeploy
from autodeploy.cli import options, serve_flags
from autodeploy.cli.serve import configure, import_packages, set_up_logging, stated_options
from autodeploy.config.sources import merged, read_yaml
from autodeploy.distributed.launchers import find_launcher
from autodeploy.errors import OptionError
from autodeploy.serve.gateway.spec import ModelSpec, PoolLimits
from autodeploy.serve.service import default_model_name
from autodeploy.serve.settings import ServerSettings

_CACHE_SHARE = 0.9  # Of the free memory, for the KV caches of all models that may be loaded at once.
# These flags belong to the port or to the pool, so a model cannot have its own.
_OF_THE_SERVER = {
    *("host", "port", "api_key", "max_body_bytes", "max_body_values", "max_update_bytes", "drain_seconds"),
    *("read_seconds", "allowed_origins", "public_metrics", "probe_port", "otlp_traces_endpoint", "log_format"),
    *("models", "max_loaded_models", "max_memory_gb"),
}


def run(args: argparse.Namespace) -> int:
    """Serves several models until a signal comes."""
    set_up_logging(args)
    specs, limits = configure_models(args)
    from autodeploy.serve.gateway.run import serve_models

    takes_updates = any(spec.settings.allow_weight_updates for spec in specs)  # Their large bodies pass the gateway.
    return serve_models(specs, replace(specs[0].settings, allow_weight_updates=takes_updates), limits)


def configure_models(args: argparse.Namespace) -> tuple[list[ModelSpec], PoolLimits]:
    """Reads the flags and the file of models, and checks all that it can before a model loads.

    Raises:
        OptionError: If an option is not valid, or the models do not go together.
    """
    if find_launcher():
        raise OptionError("Several models cannot run under a launcher. Leave it out, and give a model a world_size.")
    entries = _entries(args)
    num_at_once = min(len(entries), args.max_loaded_models or len(entries))
    specs = []
    for label, name, entry in entries:
        try:
            spec = _spec_of(_with_entry(args, entry), name, num_at_once)
            if spec.is_kept and {"idle_seconds", "idle-seconds"} & entry.keys():
                raise OptionError("This model stays loaded, so leave out its idle_seconds.")
            specs.append(spec)
        except OptionError as error:
            raise OptionError(f"{label}: {error}") from None
    _check_together(specs, args.max_loaded_models)
    max_bytes = args.max_memory_gb and int(args.max_memory_gb * 1e9)
    return specs, PoolLimits(max_models=args.max_loaded_models, max_bytes=max_bytes)


def _entries(args: argparse.Namespace) -> list[tuple[str, str, dict[str, Any]]]:
    """Returns for each model what an error calls it, its name, and its own options."""
    models = [] if args.model is None else [args.model, *args.more_models]
    if args.served_model_name and (args.models or len(models) > 1):
        raise OptionError("--served_model_name names only one model. Name each in a file, and pass that as --models.")
    entries = [(model, args.served_model_name or default_model_name(model), {"model": model}) for model in models]
    if args.models:
        for name, entry in _read_models(args.models).items():
            entries.append((f"{args.models!r}, model {name!r}", name, entry))
    return entries


class _UniqueKeyLoader(yaml.SafeLoader):
    """Rejects a key that stands twice. PyYAML would drop the first model of that name."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} stands twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def _read_models(path: str) -> dict[str, dict[str, Any]]:
    content = read_yaml(path, _UniqueKeyLoader)
    models = content.get("models")
    if not models or not isinstance(models, dict) or len(content) > 1:
        raise OptionError(
            f"{path!r} must hold only 'models:', with a line 'NAME: MODEL' for each model, or 'NAME:' and its options."
            " Options for all models are flags, or stand in the file of --config."
        )
    entries = {}
    for name, entry in models.items():
        if not isinstance(name, str) or not name:
            raise OptionError(f"{path!r}: YAML does not read the name {name!r} as text. Put it in quotes.")
        if isinstance(entry, str):
            entry = {"model": entry}
        if not isinstance(entry, dict | None):
            raise OptionError(f"{path!r}, model {name!r}: Give its Hub name or folder, or 'option: value' lines.")
        entries[name] = {"model": name} | (entry or {})
    return entries


class _EntryParser(argparse.ArgumentParser):
    """Parses the options of a model in a file as the flags of the same names."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        options.add_engine_flags(self)
        serve_flags.add_serve_flags(self)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message.removeprefix('argument ')}.")

    def action_of(self, key: str) -> argparse.Action | None:
        return self._option_string_actions.get("--" + key.replace("_", "-"))


def _with_entry(args: argparse.Namespace, entry: dict[str, Any]) -> argparse.Namespace:
    """Returns the command's arguments with a model's own on top. A key is a flag, or else an option of `LLM`."""
    parser = _EntryParser()
    values: dict[str, Any] = {}  # Those that no flag can express.
    flags = []
    llm_options = {}
    for key, value in entry.items():
        action = parser.action_of(str(key))
        if value is None and (action or key == "model"):
            raise OptionError(f"{key} has no value. Give one, or leave it out.")
        if (key == "model" or _takes_text(action)) and not isinstance(value, str | list | dict):
            raise OptionError(f"YAML reads the value of {key} as {value!r}, and not as text. Put it in quotes.")
        if key == "model":
            values["model"] = str(value)
        elif action is None:
            llm_options[key] = value
        elif action.dest in _OF_THE_SERVER:
            raise OptionError(f"{key} holds for the whole server. Pass it as the flag --{key}.")
        elif action.dest == "served_model_name":
            raise OptionError(f"Leave out {key}. The key under 'models:' is the name.")
        elif action.nargs == 0 and not isinstance(value, bool):
            raise OptionError(f"{key} must be true or false, and not {value!r}.")
        elif action.nargs == 0 and not value:
            values[action.dest] = False
        else:
            flags += _as_flags(str(key), value, action)
    result = parser.parse_args(flags, argparse.Namespace(**deepcopy(vars(args)) | values))
    # The command's --set, or its flag of another name, would win over the model's flags. A later --set wins over all.
    of_flags = stated_options(parser.parse_args(flags, argparse.Namespace(**values)))
    of_flags.pop("yaml_extra", None)  # The model's files are added to the command's.
    own = [*of_flags.items(), *llm_options.items()]
    result.set = [*(result.set or ()), *(f"{key}={yaml.safe_dump(value)}" for key, value in own)]
    return result


def _takes_text(action: argparse.Action | None) -> bool:
    return action is not None and action.nargs != 0 and action.type is None and action.dest != "devices"


def _as_flags(key: str, value: Any, action: argparse.Action) -> list[str]:
    flag = "--" + key.replace("_", "-")
    if action.nargs == 0:
        return [flag]
    if isinstance(value, dict) and action.type is serve_flags.named_path:
        value = [f"{name}={path}" for name, path in value.items()]
    if isinstance(value, list) and isinstance(action, argparse._AppendAction):
        return [f"{flag}={item}" for item in value]
    if isinstance(value, list) and action.dest == "devices":
        value = ",".join(map(str, value))
    if isinstance(value, dict | list):
        value = json.dumps(value, default=str)
    return [f"{flag}={value}"]


def _spec_of(args: argparse.Namespace, name: str, num_at_once: int) -> ModelSpec:
    if args.model.startswith(("/", "./", "../")) and not Path(args.model).exists():
        raise OptionError(f"There is no folder or file {args.model!r}.")
    settings, llm_options = configure(args)
    if num_at_once > 1 and not llm_options.get("gpu_memory_utilization"):  # Else the first would fill a GPU.
        share = {"kv_cache_config": {"free_gpu_memory_fraction": _CACHE_SHARE / num_at_once}}
        llm_options = merged(share, llm_options)
    return ModelSpec(
        name=name,
        make_llm=partial(_make_llm, args, name, llm_options),
        settings=replace(settings, served_model_name=name),
        idle_seconds=_idle_seconds(args, settings),
    )


def _idle_seconds(args: argparse.Namespace, settings: ServerSettings) -> float | None:
    """Returns None for a model that stays loaded. One that clients may change must, or their changes would be lost."""
    may_change = settings.allow_adapter_updates or settings.allow_weight_updates or settings.enable_sleep_mode
    if args.keep_loaded or may_change:
        return None
    if args.idle_seconds is None:
        return serve_flags.DEFAULT_IDLE_SECONDS
    return args.idle_seconds


def _check_together(specs: list[ModelSpec], max_models: int | None) -> None:
    names = Counter(spec.name for spec in specs)
    names.update(name for spec in specs for name, _ in spec.settings.lora)
    ((name, count),) = names.most_common(1)
    if count > 1:
        raise OptionError(f"{count} models or adapters are named {name!r}. Name each in a file, passed as --models.")
    num_kept = sum(spec.is_kept for spec in specs)
    needed = min(num_kept + 1, len(specs))
    if max_models and max_models < needed:
        raise OptionError(f"{num_kept} of the models stay loaded, so --max_loaded_models must be at least {needed}.")


def _make_llm(args: argparse.Namespace, name: str, llm_options: dict[str, Any]) -> "autodeploy.LLM":
    """Loads a model, in its own process."""
    set_up_logging(args, name)
    import_packages(args)
    return autodeploy.LLM(**llm_options)

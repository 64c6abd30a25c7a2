"""`autodeploy serve`: turns the flags into the options of the server and its LLM, and runs the server."""

import argparse
import importlib
import logging
import os
import sys
from pathlib import Path
from typing import Any

import yaml

import autodeploy
from autodeploy.cli import options, serve_flags
from autodeploy.cli.chat_template_flag import read_chat_template
from autodeploy.cli.log_format import FORMATTERS
from autodeploy.config.llm_args import LlmArgs, explicit_options
from autodeploy.config.sources import merged, normalize_aliases
from autodeploy.errors import OptionError, describe
from autodeploy.serve.parsing.formats import check_parser_names
from autodeploy.serve.settings import ServerSettings
from autodeploy.serve.tracing import check_endpoint
from autodeploy.shim.trtllm import launch
from autodeploy.shim.trtllm.hooks import PLUGIN_FOLDER

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    """Serves until a signal comes or the engine fails."""
    set_up_logging(args)
    settings, llm_options = configure(args)
    from autodeploy.serve.run import serve

    return serve(lambda: autodeploy.LLM(**llm_options), settings)


def set_up_logging(args: argparse.Namespace, model_name: str | None = None) -> None:
    """Sets the log's level and format. In the process of one of several models, each line also gets its name."""
    logging.getLogger("autodeploy").setLevel(serve_flags.LOG_LEVELS[args.log_level])
    if model_name:
        logging.basicConfig()
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.StreamHandler:
            handler.setFormatter(FORMATTERS[args.log_format](model_name))


def configure(args: argparse.Namespace) -> tuple[ServerSettings, dict[str, Any]]:
    """Reads the flags, and checks all that it can before a port is taken or a model loads.

    Returns:
        The server's settings, and the keyword arguments of its `LLM`.

    Raises:
        OptionError: If a flag is unsupported or its value is not valid.
    """
    unsupported = options.given(args, serve_flags.UNSUPPORTED)
    if unsupported:
        raise OptionError(f"This server does not support {_as_flags(unsupported)}. Leave that out.")
    hints = options.given(args, serve_flags.HINTS)
    if hints:
        logger.info("Ignored, as hints for TensorRT-LLM's own engine: %s", _as_flags(hints))
    import_packages(args)
    llm_args = LlmArgs(**stated_options(args))
    # With a backend named, the vocabulary is read at the start, and not while streams are open.
    llm_options = {"guided_decoding_backend": "llguidance"} | options.INTERACTIVE_DEFAULTS | explicit_options(llm_args)
    return _settings(args, llm_args), launch.with_ranks(llm_options)


def _as_flags(names: dict[str, Any]) -> str:
    return ", ".join(f"--{name}" for name in names)


def stated_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns only the options that flags set. A default would hide a file's value, or a launcher's rank count."""
    stated = normalize_aliases(options.engine_options(args) | options.given(args, serve_flags.ENGINE))
    cache = options.given(args, serve_flags.KV_CACHE)
    if cache:
        stated = merged(stated, {"kv_cache_config": cache})
    if args.allow_adapter_updates:
        stated["enable_lora"] = True
    for assignment in args.set or ():
        stated = merged(stated, normalize_aliases(_as_options(assignment)))
    return stated


def _as_options(assignment: str) -> dict[str, Any]:
    """Turns the `a.b=VALUE` of one --set into nested dicts."""
    path, equals, text = assignment.partition("=")
    if not equals:
        raise OptionError(f"--set {assignment!r} needs a value, as in --set kv_cache_config.max_tokens=4096.")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise OptionError(f"The value of --set {path!r} is not YAML ({describe(error)}).") from None
    for name in reversed(path.split(".")):
        value = {name: value}
    return value


def _settings(args: argparse.Namespace, llm_args: LlmArgs) -> ServerSettings:
    stated = {"api_key": os.environ.get(serve_flags.KEY_VARIABLE), "reasoning_parser": llm_args.reasoning_parser}
    settings: dict[str, Any] = stated | options.given(args, serve_flags.SETTINGS)
    # An unset shell variable gives an empty value, which would open the server to all.
    if settings["api_key"] is not None and not settings["api_key"].strip():
        raise OptionError(f"The API key is empty. Give one, or leave out --api-key and {serve_flags.KEY_VARIABLE}.")
    if settings.get("host") == "":
        raise OptionError("--host is empty. Name an address, or 0.0.0.0 for all.")
    return checked_settings(args, settings)


def checked_settings(args: argparse.Namespace, stated: dict[str, Any]) -> ServerSettings:
    """Makes the settings from the values of their flags. It reads the chat template, and checks the names in them."""
    settings = dict(stated)
    if "allowed_origins" in settings:
        settings["allowed_origins"] = [origin for origins in settings["allowed_origins"] for origin in origins]
    if "*" in settings.get("allowed_origins", ()) and not settings["api_key"]:
        raise OptionError("--allowed_origins '*' would let any web page use this server. Add --api-key, or name them.")
    if "otlp_traces_endpoint" in settings:
        check_endpoint(settings["otlp_traces_endpoint"])
    if settings.get("probe_port") and settings["probe_port"] == settings.get("port", ServerSettings.port):
        raise OptionError("--probe_port must differ from --port, since it answers while that one is closed.")
    serve_flags.check_lora_names(args)
    if "chat_template" in settings:
        settings["chat_template"] = read_chat_template(settings["chat_template"])
    for name in ("tool_parser", "reasoning_parser"):
        if settings.get(name) == "auto":
            settings[name] = None
    check_parser_names(settings.get("tool_parser"), settings.get("reasoning_parser"))
    return ServerSettings(**settings)


def import_packages(args: argparse.Namespace) -> None:
    """Imports the packages that --custom_module_dirs names."""
    for folder in args.custom_module_dirs or ():
        if folder != PLUGIN_FOLDER:  # That one is for TensorRT-LLM's server.
            _import_package(folder)


def _import_package(folder: Path) -> None:
    sys.path.append(str(folder.parent))  # It stays, for the ranks that import a factory from there.
    try:
        module = importlib.import_module(folder.name)
    except Exception as error:
        raise OptionError(f"--custom_module_dirs: {str(folder)!r} does not import ({describe(error)}).") from error
    if not module.__file__ or Path(module.__file__).resolve().parent != folder:
        raise OptionError(
            f"--custom_module_dirs: {str(folder)!r} needs an __init__.py, and a name no other module has."
        )

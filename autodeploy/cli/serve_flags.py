"""The flags of `autodeploy serve`: those of trtllm-serve, and one for each of the server's settings."""

import argparse
import json
import logging
import re
from pathlib import Path
from typing import Any

from autodeploy.cli import options
from autodeploy.cli.log_format import FORMATTERS
from autodeploy.cli.options import SWITCH, Flags, count
from autodeploy.errors import OptionError
from autodeploy.serve.settings import ServerSettings

KEY_VARIABLE = "AUTODEPLOY_API_KEY"
DEFAULT_IDLE_SECONDS = 900
LOG_LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "verbose": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "internal_error": logging.CRITICAL,
}


def amount(text: str) -> int:
    """Parses a flag's value as an integer of at least 0."""
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, not {text}")
    return int(text)


def port(text: str) -> int:
    """Parses a flag's value as a TCP port."""
    if not 0 <= int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def seconds(text: str) -> float:
    """Parses a flag's value as a duration."""
    if not 0 <= float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"must be from 0 to a million seconds, not {text}")
    return float(text)


def gigabytes(text: str) -> float:
    """Parses a flag's value as a size."""
    if not 0 < float(text) <= 1e9:
        raise argparse.ArgumentTypeError(f"must be a number of gigabytes above 0, not {text}")
    return float(text)


def folder(text: str) -> Path:
    """Parses a flag's value as an existing folder."""
    if not text or not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text).resolve()


def origins(text: str) -> list[str]:
    """Parses a flag's value as one origin, or as a JSON list of them, in the form in which browsers send them."""
    names = json.loads(text) if text.startswith("[") else [text]
    for name in names:
        if not re.fullmatch(r"\*|[a-zA-Z][\w+.-]*://[^/\s*,]+/?", str(name)):
            raise argparse.ArgumentTypeError(f"must be like https://example.com or http://localhost:3000, not {name!r}")
    return [re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", name.lower().rstrip("/")) for name in names]


def time_limit(text: str) -> float:
    """Parses a flag's value as a duration above 0."""
    if not seconds(text):
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def json_object(text: str) -> dict[str, Any]:
    """Parses a flag's value as a JSON object."""
    value = json.loads(text)
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r}")
    return value


def named_path(text: str) -> tuple[str, str]:
    """Parses a flag's value as NAME=PATH."""
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"must be NAME=PATH, not {text!r}")
    return name, path


# One for each field of ServerSettings.
SETTINGS: Flags = {
    "host": {"help": "the address to listen on"},
    "port": {"type": port, "help": "the port to listen on; 0 takes a free one"},
    "served_model_name": {"metavar": "NAME", "help": "what clients call the model"},
    "check_model_name": {**SWITCH, "help": "answer 404 to a request that names another model"},
    "api_key": {
        "metavar": "KEY",
        "help": f"the key that clients must send; {KEY_VARIABLE} keeps it out of the process list",
    },
    "chat_template": {"metavar": "FILE", "help": "a Jinja template: its file or its text"},
    "default_chat_template_kwargs": {
        "type": json_object,
        "metavar": "JSON",
        "help": "variables of the chat template, which a request may override",
    },
    "allow_request_chat_template": {**SWITCH, "help": "run chat templates that come in requests"},
    "tool_parser": {"metavar": "NAME", "help": "the format of tool calls (default: detected from the tokenizer)"},
    "reasoning_parser": {"metavar": "NAME", "help": "the format of reasoning (default: detected from the tokenizer)"},
    "stop_in_reasoning": {**SWITCH, "help": "let stop strings end a chat in its reasoning, and not only in its answer"},
    "penalize_prompt": {
        **SWITCH,
        "help": "let presence_penalty and frequency_penalty count the prompt too, as trtllm-serve does",
    },
    "ignore_unsupported_fields": {**SWITCH, "help": "answer a request without the fields that cannot be obeyed"},
    "lora": {"type": named_path, "action": "append", "metavar": "NAME=PATH", "help": "a LoRA adapter; may be repeated"},
    "allow_adapter_updates": {**SWITCH, "help": "let clients load adapters from any path or Hub name, and unload them"},
    "allow_weight_updates": {**SWITCH, "help": "let clients overwrite the weights, also from any path, and use /sleep"},
    "enable_sleep_mode": {**SWITCH, "help": "let clients use /sleep, /wake_up and /reset_prefix_cache"},
    "max_queued_requests": {
        "type": amount,
        "metavar": "N",
        "help": "how many requests may wait beyond those that run; more get 429",
    },
    "max_body_bytes": {"type": count, "metavar": "N", "help": "the largest request body"},
    "max_update_bytes": {"type": count, "metavar": "N", "help": "the largest body of /update_weights"},
    "max_body_values": {"type": count, "metavar": "N", "help": "the most JSON values in a request body"},
    "max_n": {"type": count, "metavar": "N", "help": "the largest n or best_of of a request"},
    "max_reply_logprobs": {"type": count, "metavar": "N", "help": "the most logprobs in one reply"},
    "drain_seconds": {
        "type": seconds,
        "metavar": "S",
        "help": "how long open requests may take to finish after SIGTERM",
    },
    "read_seconds": {"type": time_limit, "metavar": "S", "help": "how long a client may take to send a request"},
    "allowed_origins": {
        "type": origins,
        "action": "append",
        "metavar": "ORIGIN",
        "help": "a site whose pages may call the server (CORS); may be repeated",
    },
    "public_metrics": {**SWITCH, "help": "serve /prometheus/metrics without the API key"},
    "probe_port": {"type": port, "metavar": "PORT", "help": "answer /live and /ready here, also while loading"},
    "otlp_traces_endpoint": {"metavar": "URL", "help": "send an OpenTelemetry span for each request there"},
    "max_images": {"type": amount, "metavar": "N", "help": "the most images in one request"},
    "max_image_bytes": {"type": count, "metavar": "N", "help": "the largest image file"},
    "image_fetch_seconds": {"type": seconds, "metavar": "S", "help": "how long an image may take to download"},
    "allow_private_image_urls": {**SWITCH, "help": "fetch images from this host and its private networks too"},
    "allowed_image_folder": {"type": folder, "metavar": "DIR", "help": "the folder from which file: URLs may be read"},
}

# Any of these puts the models behind the gateway, as a second model does.
SEVERAL_MODELS: Flags = {
    "models": {"metavar": "FILE", "help": "a YAML file that names models, and gives each its own options"},
    "idle_seconds": {
        "type": seconds,
        "metavar": "S",
        "help": f"unload a model that has had no request for so long (default: {DEFAULT_IDLE_SECONDS})",
    },
    "keep_loaded": {**SWITCH, "help": "load at the start instead of on first use, and never unload"},
    "max_loaded_models": {"type": count, "metavar": "N", "help": "the most models that are loaded at once"},
    "max_memory_gb": {
        "type": gigabytes,
        "metavar": "GB",
        "help": "unload idle models while all together hold more of the host's memory",
    },
}
# Those that bear on the answer to a request, wherever it comes from.
REQUEST_SETTINGS: Flags = {
    name: SETTINGS[name]
    for name in (
        *("served_model_name", "check_model_name", "lora", "chat_template", "allow_request_chat_template"),
        *("tool_parser", "reasoning_parser", "stop_in_reasoning", "penalize_prompt", "ignore_unsupported_fields"),
        *("max_body_bytes", "max_body_values", "max_n", "max_reply_logprobs", "max_images", "max_image_bytes"),
        *("image_fetch_seconds", "allow_private_image_urls", "allowed_image_folder"),
    )
}

# Options of LLM under the same name. LlmArgs rejects what it cannot do.
ENGINE: Flags = {
    "backend": {"help": "_autodeploy, the only one"},
    "tensor_parallel_size": {"also": ["tp_size"], "type": int, "metavar": "N", "help": "the same as --world-size"},
    "pipeline_parallel_size": {"also": ["pp_size"], "type": int, "help": argparse.SUPPRESS},
    "context_parallel_size": {"also": ["cp_size"], "type": int, "help": argparse.SUPPRESS},
    "moe_expert_parallel_size": {"also": ["ep_size"], "type": int, "help": argparse.SUPPRESS},
    "moe_cluster_parallel_size": {"also": ["cluster_size"], "type": int, "help": argparse.SUPPRESS},
    "generation_config": {
        "metavar": "SOURCE",
        "help": "take sampling defaults from generation_config.json: auto for the model's own, or a folder",
    },
    "agent_percentage": {"type": float, "help": argparse.SUPPRESS},
    "max_beam_width": {"type": int, "help": argparse.SUPPRESS},
    "enable_chunked_prefill": {
        **SWITCH,
        "help": "split long prompts over steps (default: on, unless --config turns it off)",
    },
}
KV_CACHE: Flags = {
    "free_gpu_memory_fraction": {
        "also": ["kv_cache_free_gpu_memory_fraction"],
        "type": float,
        "metavar": "SHARE",
        "help": "the KV cache's share of the memory that is left after the weights",
    },
}
_OTHERS: Flags = {
    "set": {
        "action": "append",
        "metavar": "OPTION=VALUE",
        "help": "any option of LLM, as a.b=YAML; it overrides other flags",
    },
    "custom_module_dirs": {"action": "append", "type": folder, "metavar": "DIR", "help": "a package to import first"},
    "log_format": {"choices": FORMATTERS, "default": "text", "help": "how each line of the log is written"},
    "log_level": {
        "choices": LOG_LEVELS,
        "default": "info",
        "metavar": "LEVEL",
        "help": "debug, info, warning or error",
    },
}

_VALUE: dict[str, Any] = {"help": argparse.SUPPRESS}
_SWITCH = _VALUE | SWITCH
# Flags of trtllm-serve that only tune its own engine. They cannot change a result, so they are logged and ignored.
HINTS: Flags = {
    **dict.fromkeys(
        [
            "gpus_per_node",
            "num_postprocess_workers",
            "num_serve_frontends",
            "num_input_processor_workers",
            "num_media_load_workers",
        ],
        _VALUE | {"type": int},
    ),
    **dict.fromkeys(
        [
            "fail_fast_on_attention_window_too_large",
            "enable_attention_dp",
            "enable_locality_domains",
            "enable_xqa_jit",
            "disable_xqa_jit",
            "telemetry",
            "no_telemetry",
        ],
        _SWITCH,
    ),
}
# Flags of trtllm-serve whose feature does not exist here. They are parsed, so that the error can name them.
UNSUPPORTED: Flags = {
    **dict.fromkeys(
        [
            "agent_types",
            "custom_tokenizer",
            "disagg_cluster_uri",
            "grpc_protocol",
            "media_io_kwargs",
            "metadata_server_config_file",
            "middleware",
            "post_processor_hook",
            "report_addr",
            "server_role",
            "video_pruning_rate",
            "visual_gen_args",
        ],
        _VALUE,
    ),
    **dict.fromkeys(
        [
            "enable_visual_gen",
            "grpc",
            "openengine_enable_load_metrics",
        ],
        _SWITCH,
    ),
}


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that `autodeploy serve` has beside the engine's."""
    settings = dict(SETTINGS)
    for name, default in vars(ServerSettings()).items():
        if default:
            settings[name] = SETTINGS[name] | {"help": f"{SETTINGS[name]['help']} (default: {default})"}
    options.add_flags(parser.add_argument_group("server"), settings)
    options.add_flags(parser.add_argument_group("several models"), SEVERAL_MODELS)
    options.add_flags(
        parser.add_argument_group("as in trtllm-serve"), ENGINE | KV_CACHE | _OTHERS | HINTS | UNSUPPORTED
    )


def needs_gateway(args: argparse.Namespace) -> bool:
    """Returns whether the command asks for several models, or for one that loads and unloads as they do."""
    return bool(args.more_models or options.given(args, SEVERAL_MODELS))


def check_lora_names(args: argparse.Namespace) -> None:
    """Raises `OptionError` if two --lora flags give the same name."""
    names = [name for name, _ in args.lora or ()]
    if len(set(names)) < len(names):
        raise OptionError("--lora gives one name twice. Give each adapter its own.")

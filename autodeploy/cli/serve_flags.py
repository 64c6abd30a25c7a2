"""The flags of `autodeploy serve`: those of trtllm-serve, and one for each of the server's settings."""

import argparse
import logging
from pathlib import Path
from typing import Any

from autodeploy.cli import options
from autodeploy.cli.options import SWITCH, Flags, count
from autodeploy.serve.settings import ServerSettings

KEY_VARIABLE = "AUTODEPLOY_API_KEY"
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
    if int(text) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, not {text}")
    return int(text)


def port(text: str) -> int:
    if not 0 <= int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"must be from 0 to 65535, not {text}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 <= float(text) <= 1e6:
        raise argparse.ArgumentTypeError(f"must be from 0 to a million seconds, not {text}")
    return float(text)


def folder(text: str) -> Path:
    if not text or not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text).resolve()


def named_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"must be NAME=PATH, not {text!r}")
    return name, path


SETTINGS: Flags = {
    "host": {"help": "the address to listen on"},
    "port": {"type": port, "help": "0 takes a free one"},
    "served_model_name": {"metavar": "NAME", "help": "what clients call the model"},
    "api_key": {"metavar": "KEY", "help": f"that clients must send; {KEY_VARIABLE} keeps it out of the process list"},
    "chat_template": {"metavar": "FILE", "help": "a Jinja template: its file or its text"},
    "allow_request_chat_template": {**SWITCH, "help": "run the templates that requests bring"},
    "tool_parser": {"metavar": "NAME", "help": "the form of tool calls (default: found from the tokenizer)"},
    "reasoning_parser": {"metavar": "NAME", "help": "the form of reasoning text (default: found from the tokenizer)"},
    "lora": {"type": named_path, "action": "append", "metavar": "NAME=PATH", "help": "an adapter; may be repeated"},
    "allow_adapter_updates": {**SWITCH, "help": "let clients load adapters from any path or Hub name, and unload them"},
    "max_queued_requests": {"type": amount, "metavar": "N", "help": "beyond those that run; more get 429"},
    "max_body_bytes": {"type": count, "metavar": "N", "help": "of a request"},
    "max_n": {"type": count, "metavar": "N", "help": "answers to one request"},
    "drain_seconds": {"type": seconds, "metavar": "S", "help": "for open requests to finish after SIGTERM"},
    "max_images": {"type": amount, "metavar": "N", "help": "in one request"},
    "max_image_bytes": {"type": count, "metavar": "N", "help": "of one image"},
    "image_fetch_seconds": {"type": seconds, "metavar": "S", "help": "to download an image"},
    "allow_private_image_urls": {**SWITCH, "help": "fetch images from this host and its private networks too"},
    "allowed_image_folder": {"type": folder, "metavar": "DIR", "help": "read file: images from here"},
}

# Options of LLM under the same name. LlmArgs refuses what it cannot do.
ENGINE: Flags = {
    "backend": {"help": "_autodeploy, the only one"},
    "tensor_parallel_size": {"also": ["tp_size"], "type": int, "metavar": "N", "help": "the same as --world-size"},
    "pipeline_parallel_size": {"also": ["pp_size"], "type": int, "help": argparse.SUPPRESS},
    "context_parallel_size": {"also": ["cp_size"], "type": int, "help": argparse.SUPPRESS},
    "moe_expert_parallel_size": {"also": ["ep_size"], "type": int, "help": argparse.SUPPRESS},
    "moe_cluster_parallel_size": {"also": ["cluster_size"], "type": int, "help": argparse.SUPPRESS},
    "generation_config": {"help": argparse.SUPPRESS},
    "agent_percentage": {"type": float, "help": argparse.SUPPRESS},
    "max_beam_width": {"type": int, "help": argparse.SUPPRESS},
    "enable_chunked_prefill": {**SWITCH, "help": "which is on unless a file turns it off"},
}
KV_CACHE: Flags = {
    "free_gpu_memory_fraction": {
        "also": ["kv_cache_free_gpu_memory_fraction"],
        "type": float,
        "metavar": "SHARE",
        "help": "of the memory left after the weights, for the KV cache",
    },
}
_OTHERS: Flags = {
    "set": {"action": "append", "metavar": "OPTION=VALUE", "help": "any option, as a.b=YAML; it beats other flags"},
    "custom_module_dirs": {"action": "append", "type": folder, "metavar": "DIR", "help": "a package to import first"},
    "log_level": {
        "choices": LOG_LEVELS,
        "default": "info",
        "metavar": "LEVEL",
        "help": "debug, info, warning or error",
    },
}

_VALUE: dict[str, Any] = {"help": argparse.SUPPRESS}
_SWITCH = _VALUE | SWITCH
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
            "otlp_traces_endpoint",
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
            "enable_sleep_mode",
            "enable_visual_gen",
            "grpc",
            "openengine_enable_load_metrics",
        ],
        _SWITCH,
    ),
}


def add_serve_flags(parser: argparse.ArgumentParser) -> None:
    defaults = {name: value for name, value in vars(ServerSettings()).items() if value}
    shown = {
        name: SETTINGS[name] | {"help": f"{SETTINGS[name]['help']} (default: {defaults[name]})"} for name in defaults
    }
    options.add_flags(parser.add_argument_group("server"), SETTINGS | shown)
    options.add_flags(
        parser.add_argument_group("as in trtllm-serve"), ENGINE | KV_CACHE | _OTHERS | HINTS | UNSUPPORTED
    )

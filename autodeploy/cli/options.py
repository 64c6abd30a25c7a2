"""The flags that commands share."""

import argparse
import json
from typing import Any

from autodeploy.config.sampling_params import SamplingParams


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


Flags = dict[str, dict[str, Any]]  # For each name, the arguments of `add_argument`, and under "also" its other names.
SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_ENGINE: Flags = {
    "revision": {"also": ["hf_revision"], "help": "a branch, tag or commit on the Hub"},
    "tokenizer": {"help": "a name or folder, if not the model's own"},
    "device": {"help": "auto, cpu, cuda or cuda:N"},
    "dtype": {"help": "auto, float32, float16 or bfloat16"},
    "quantize": {"help": "int8 or int4 at load, or gptq to insist on such a checkpoint"},
    "enable_lora": {**SWITCH, "help": "take adapters, which --lora implies"},
    "speculative_config": {"type": json.loads, "metavar": "JSON", "help": 'such as {"decoding_type": "NGram"}'},
    "cache_dir": {"metavar": "DIR", "help": "for plans and quantized weights (default: ~/.cache/autodeploy)"},
    "max_seq_len": {"type": int, "metavar": "N", "help": "prompt and answer together"},
    "max_batch_size": {"type": int, "metavar": "N", "help": "requests that run at once"},
    "max_num_tokens": {"type": int, "metavar": "N", "help": "tokens in one step"},
    "num_threads": {"type": int, "metavar": "N", "help": "for each rank"},
    "world_size": {
        "type": int,
        "metavar": "N",
        "help": "ranks that share the model (default: 1, or all of a launcher)",
    },
    "data_parallel_size": {"type": int, "metavar": "M", "help": "copies of the model, each on --world-size ranks"},
    "devices": {"metavar": "0,1", "help": "the GPUs for the ranks of a host"},
    "rank_timeout": {"type": float, "metavar": "SECONDS", "help": "after which a silent rank counts as lost"},
    "trust_remote_code": {**SWITCH, "help": "run the code that comes with the checkpoint"},
    "skip_loading_weights": {**SWITCH, "help": "use random weights"},
}
_SAMPLING: Flags = {
    "temperature": {"type": float, "metavar": "T", "help": "without this, --top-k or --top-p, decoding is greedy"},
    "top_k": {"type": int, "metavar": "K"},
    "top_p": {"type": float, "metavar": "P"},
    "min_p": {"type": float, "metavar": "P"},
    "repetition_penalty": {"type": float, "metavar": "X"},
    "seed": {"type": int},
    "stop": {"action": "append", "metavar": "TEXT", "help": "end the answer here; may be repeated"},
}
EMBEDDING: Flags = {
    "pooling": {"metavar": "MODE", "help": "such as mean or lasttoken (default: the checkpoint's own, or mean)"},
    "normalize": {"action": argparse.BooleanOptionalAction, "help": "to length 1 (default: as the checkpoint says)"},
    "dimensions": {"type": count, "metavar": "N", "help": "keep only so many"},
    "prompt_name": {"metavar": "NAME", "help": "one of the checkpoint's prefixes"},
    "truncate": {**SWITCH, "help": "drop the end of a text that is too long"},
}
LORA: Flags = {"lora": {"metavar": "PATH", "help": "an adapter: a PEFT folder or a Hub name"}}
_CACHE_DTYPE: Flags = {"kv_cache_dtype": {"metavar": "DTYPE", "help": "auto, float32, float16, bfloat16 or int8"}}


def add_flags(group: Any, flags: Flags) -> None:
    for name, settings in flags.items():
        names = [name, *settings.get("also", ())]
        spellings = dict.fromkeys(
            f"--{alias.replace('_', dash)}" for alias in names for dash in "-_"
        )  # As TensorRT-LLM.
        group.add_argument(*spellings, **{key: value for key, value in settings.items() if key != "also"})


def given(args: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: getattr(args, name) for name in flags if getattr(args, name) is not None}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("-v", "--verbose", action="store_true", help="log each stage of the start")
    group = parser.add_argument_group("engine")
    config = {"action": "append", "metavar": "FILE", "help": "YAML with any option of LLM; flags beat it"}
    add_flags(group, {"config": config | {"also": ["extra_llm_api_options"]}} | _ENGINE | _CACHE_DTYPE)


def add_sampling_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    length = {"type": int, "default": max_tokens, "metavar": "N", "help": f"the longest answer (default: {max_tokens})"}
    add_flags(parser.add_argument_group("sampling"), {"max_tokens": length} | _SAMPLING | LORA)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    implied = {
        "yaml_extra": args.config,
        "kv_cache_config": args.kv_cache_dtype and {"dtype": args.kv_cache_dtype},
        "enable_lora": bool(getattr(args, "lora", None)),
    }
    return {"model": args.model, **given(args, _ENGINE), **{name: value for name, value in implied.items() if value}}


def lora_request(args: argparse.Namespace, llm: Any) -> Any:
    return llm.load_adapter("lora", args.lora) if args.lora else None


def image_parts(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Read before the model loads, so that a bad file fails at once."""
    if not args.image:
        return []
    from autodeploy.inputs.images import read_image

    return [{"type": "image", "image": read_image(name, number)} for number, name in enumerate(args.image)]


def user_message(text: str, image_parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*image_parts, {"type": "text", "text": text}] if image_parts else text}


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    return SamplingParams(max_tokens=args.max_tokens, **given(args, _SAMPLING))

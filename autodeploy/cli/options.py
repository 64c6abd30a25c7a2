"""The flags that several subcommands share, and the objects that are built from them."""

import argparse
import json
from typing import Any

from autodeploy.config.sampling_params import SamplingParams


def count(text: str) -> int:
    """Parses a flag's value as an integer of at least 1."""
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return value


Flags = dict[str, dict[str, Any]]  # For each name, the arguments of `add_argument`, and under "also" its other names.
SWITCH: dict[str, Any] = {"action": "store_true", "default": None}
_ENGINE: Flags = {
    "revision": {"also": ["hf_revision"], "help": "a branch, tag or commit on the Hub"},
    "tokenizer": {"help": "the tokenizer's Hub name or folder (default: the model's own)"},
    "device": {"help": "auto, cpu, cuda or cuda:N"},
    "dtype": {"help": "auto, float32, float16 or bfloat16"},
    "quantize": {"help": "int8 or int4 to quantize at load, or gptq to require a GPTQ checkpoint"},
    "enable_lora": {**SWITCH, "help": "accept LoRA adapters; --lora implies this"},
    "speculative_config": {
        "type": json.loads,
        "metavar": "JSON",
        "help": 'speculative decoding, such as {"decoding_type": "NGram"}',
    },
    "auto_speculation": {
        "action": argparse.BooleanOptionalAction,
        "help": "use suffix drafts on a CPU, where they change no result (default: on in serve and chat)",
    },
    "cache_dir": {"metavar": "DIR", "help": "the compile cache's folder (default: ~/.cache/autodeploy)"},
    "max_seq_len": {"type": int, "metavar": "N", "help": "the most tokens in a prompt and its answer together"},
    "max_batch_size": {"type": int, "metavar": "N", "help": "the most requests that run at once"},
    "max_num_tokens": {"type": int, "metavar": "N", "help": "the most tokens in one engine step"},
    "num_threads": {"type": int, "metavar": "N", "help": "CPU threads for each rank"},
    "world_size": {
        "type": int,
        "metavar": "N",
        "help": "the tensor-parallel size (default: 1, or all ranks of a launcher)",
    },
    "data_parallel_size": {"type": int, "metavar": "M", "help": "replicas of the model, each on --world-size ranks"},
    "devices": {"metavar": "0,1", "help": "the GPUs for the ranks of a host"},
    "rank_timeout": {
        "type": float,
        "metavar": "SECONDS",
        "help": "how long a rank may send no heartbeat before it counts as lost",
    },
    "trust_remote_code": {**SWITCH, "help": "run the code that comes with the checkpoint"},
    "allow_special_tokens": {**SWITCH, "help": "let a special token that is typed in a chat act as that token"},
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
    "normalize": {
        "action": argparse.BooleanOptionalAction,
        "help": "scale each vector to length 1 (default: as the checkpoint says)",
    },
    "dimensions": {"type": count, "metavar": "N", "help": "keep only the first N values of each vector"},
    "prompt_name": {"metavar": "NAME", "help": "put this prompt of the checkpoint before each text"},
    "truncate": {**SWITCH, "help": "drop the end of a text that is too long"},
}
LORA: Flags = {"lora": {"metavar": "PATH", "help": "a LoRA adapter: a PEFT folder or a Hub name"}}
INTERACTIVE_DEFAULTS: dict[str, Any] = {"auto_speculation": True}  # For commands whose users wait for each answer.
_CACHE_DTYPE: Flags = {"kv_cache_dtype": {"metavar": "DTYPE", "help": "auto, float32, float16, bfloat16 or int8"}}


def add_flags(group: Any, flags: Flags) -> None:
    """Adds flags to a parser or a group. Each is accepted with dashes and, as in TensorRT-LLM, with underscores."""
    for name, settings in flags.items():
        arguments = dict(settings)
        spellings = []
        for alias in [name, *arguments.pop("also", ())]:
            spellings.append("--" + alias.replace("_", "-"))
            if "_" in alias:
                spellings.append("--" + alias)
        group.add_argument(*spellings, **arguments)


def given(args: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    """Returns the values of those of the flags that the command line has set."""
    return {name: getattr(args, name) for name in flags if getattr(args, name) is not None}


def add_model_argument(parser: argparse.ArgumentParser, **settings: Any) -> None:
    """Adds the model's name. The keywords are those of `add_argument`."""
    summary = "a Hub name, a folder, a GGUF file, or REPO:QUANT for one on the Hub"
    parser.add_argument("model", metavar="MODEL", help=summary, **settings)


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that stand for options of `LLM`."""
    parser.add_argument("-v", "--verbose", action="store_true", help="log each stage of start-up")
    parser.set_defaults(further_options={})  # Those of vLLM's flags.
    group = parser.add_argument_group("engine")
    config = {"action": "append", "metavar": "FILE", "help": "a YAML file with any options of LLM; flags override it"}
    add_flags(group, {"config": config | {"also": ["extra_llm_api_options"]}} | _ENGINE | _CACHE_DTYPE)


def add_sampling_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    """Adds the flags that stand for `SamplingParams`, and --lora. `max_tokens` is the default of that flag."""
    length = {"type": int, "default": max_tokens, "metavar": "N", "help": f"the longest answer (default: {max_tokens})"}
    add_flags(parser.add_argument_group("sampling"), {"max_tokens": length} | _SAMPLING | LORA)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the keyword arguments of `LLM` that the flags have set."""
    result = {"model": args.model, **given(args, _ENGINE), **args.further_options}
    if args.config:
        result["yaml_extra"] = args.config
    if args.kv_cache_dtype:
        result["kv_cache_config"] = {"dtype": args.kv_cache_dtype}
    if getattr(args, "lora", None):
        result["enable_lora"] = True
    return result


def lora_request(args: argparse.Namespace, llm: Any) -> Any:
    """Loads the adapter that --lora names, and returns its `LoRARequest`. Without that flag it returns None."""
    if not args.lora:
        return None
    return llm.load_adapter("lora", args.lora)


def image_parts(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Reads each --image into a message part. Call this before the model loads, so that a bad file fails at once."""
    if not args.image:
        return []
    from autodeploy.inputs.images import read_image

    return [{"type": "image", "image": read_image(name, number)} for number, name in enumerate(args.image)]


def user_message(text: str, image_parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns a user's chat message, with the images before the text."""
    if not image_parts:
        return {"role": "user", "content": text}
    return {"role": "user", "content": [*image_parts, {"type": "text", "text": text}]}


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    """Returns the `SamplingParams` that the flags describe."""
    return SamplingParams(**sampling_settings(args))


def sampling_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the fields of `SamplingParams` that the flags have set."""
    return {"max_tokens": args.max_tokens} | given(args, _SAMPLING)

"""The flags that commands share."""

import argparse
from typing import Any

from autodeploy.sampling_params import SamplingParams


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


def add_flags(group: Any, flags: Flags) -> None:
    for name, settings in flags.items():
        names = [name, *settings.get("also", ())]
        spellings = dict.fromkeys(f"--{word.replace('_', dash)}" for word in names for dash in "-_")  # As TensorRT-LLM.
        group.add_argument(*spellings, **{key: value for key, value in settings.items() if key != "also"})


def given(args: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    return {name: getattr(args, name) for name in flags if getattr(args, name) is not None}


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("-v", "--verbose", action="store_true", help="log each stage of the start")
    group = parser.add_argument_group("engine")
    config = {"action": "append", "metavar": "FILE", "help": "YAML with any option of LLM; flags beat it"}
    add_flags(group, {"config": config | {"also": ["extra_llm_api_options"]}} | _ENGINE)


def add_sampling_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    length = {"type": int, "default": max_tokens, "metavar": "N", "help": f"the longest answer (default: {max_tokens})"}
    add_flags(parser.add_argument_group("sampling"), {"max_tokens": length} | _SAMPLING)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"model": args.model, **given(args, _ENGINE), **({"yaml_extra": args.config} if args.config else {})}


def image_parts(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Read before the model loads, so that a bad file fails at once."""
    if not args.image:
        return []
    from autodeploy.pictures import read_picture

    return [{"type": "image", "image": read_picture(name, number)} for number, name in enumerate(args.image)]


def user_message(text: str, image_parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {"role": "user", "content": [*image_parts, {"type": "text", "text": text}] if image_parts else text}


def sampling_params(args: argparse.Namespace) -> SamplingParams:
    return SamplingParams(max_tokens=args.max_tokens, **given(args, _SAMPLING))

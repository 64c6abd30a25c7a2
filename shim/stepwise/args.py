"""Furiosa's engine arguments, and the keywords of `LLM` that they mean."""
# ruff: noqa: RUF009

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Self

from autodeploy.errors import OptionError

_KV_BLOCK_SIZE = 32
_OFFLINE_STREAM_INTERVAL = 16
_COUNTS = (
    "num_speculative_tokens",
    "paged_attention_num_blocks",
    "speculative_model_paged_attention_num_blocks",
    "max_processing_samples",
    "npu_queue_limit",
)
_SWITCHES = ("use_speculative_decoding_if_possible", "is_offline")
# The options of `LLM` that go by another name here.
_RENAMED = {
    "speculative_config": "num_speculative_tokens",
    "kv_cache_config.max_tokens": "paged_attention_num_blocks",
    "max_batch_size": "max_processing_samples",
    "disable_overlap_scheduler": "npu_queue_limit",
}


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "1")


def _flag(kind: Callable[[str], Any], summary: str, default: Any = None) -> Any:
    bare = {"nargs": "?", "const": True, "metavar": "BOOL"} if kind is _truth else {}
    return field(default=default, metadata={"type": kind, "help": summary, "default": default} | bare)


def _laid_over(own: Any, given: Any) -> Any:
    """A `kv_cache_config`, say, keeps what the fields have put in it, unless it sets the same."""
    if not isinstance(own, dict):
        return given
    if hasattr(given, "model_dump"):
        given = given.model_dump(exclude_unset=True) | given.model_dump(include={"decoding_type"})
    return own | dict(given) if isinstance(given, Mapping) else given


@dataclass
class EngineArgs:
    """A field that is left unset takes its value from the `AD_*` variables, or else is chosen to fit."""

    model: str | os.PathLike[str] = field(
        metadata={"required": True, "help": "a Hub name, a checkpoint or an artifact"}
    )
    num_speculative_tokens: int | None = _flag(int, "turns speculation on, with drafts of up to this length")
    use_speculative_decoding_if_possible: bool = _flag(_truth, "false turns speculation off", True)
    data_parallel_size: int | None = _flag(int, "copies of the model (default: one for each of --devices)")
    tokenizer: Any = _flag(str, "a name or folder, if not the model's own")
    tokenizer_mode: str = _flag(str, "only auto", "auto")
    seed: int | None = _flag(int, "for the requests that have none of their own")
    devices: str | Sequence[str | int] | None = _flag(str, "cpu, or GPUs as in cuda:0,cuda:1")
    cache_dir: str | os.PathLike[str] | None = _flag(str, "for plans and quantized weights")
    backend: str | None = _flag(str, "only _autodeploy")
    paged_attention_num_blocks: int | None = _flag(int, f"the most blocks of {_KV_BLOCK_SIZE} tokens in the KV cache")
    npu_queue_limit: int | None = _flag(int, "steps in flight: 1 or 2")
    max_processing_samples: int | None = _flag(int, "requests that run at once")
    spare_blocks_ratio: float | None = _flag(float, "the share of the blocks that is held back from new requests")
    is_offline: bool | None = _flag(_truth, f"report on a request every {_OFFLINE_STREAM_INTERVAL} tokens only")
    speculative_model_paged_attention_num_blocks: int | None = _flag(int, "blocks in the draft model's KV cache")
    packing_type: str = _flag(str, "only IDENTITY", "IDENTITY")
    speculative_model: str | os.PathLike[str] | None = _flag(str, "a draft model (default: drafts from n-grams)")

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        for each in fields(cls):
            parser.add_argument(f"--{each.name.replace('_', '-')}", **each.metadata)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**{each.name: getattr(args, each.name) for each in fields(cls) if hasattr(args, each.name)})

    def llm_options(self, **further: Any) -> dict[str, Any]:
        """The keywords of `LLM` for all fields but `seed`, which belongs to the engine. `further` ones beat them."""
        self._check()
        blocks = self.paged_attention_num_blocks
        options = {
            "model": self.model,
            "tokenizer": self.tokenizer,
            "tokenizer_mode": self.tokenizer_mode,
            "cache_dir": self.cache_dir,
            "backend": self.backend,
            "data_parallel_size": self.data_parallel_size,
            "max_batch_size": self.max_processing_samples,
            "spare_blocks_ratio": self.spare_blocks_ratio,
            "kv_cache_config": blocks and {"max_tokens": blocks * _KV_BLOCK_SIZE, "tokens_per_block": _KV_BLOCK_SIZE},
            "disable_overlap_scheduler": self.npu_queue_limit and self.npu_queue_limit == 1,
            "stream_interval": _OFFLINE_STREAM_INTERVAL if self.is_offline else None,
        }
        stated = {name: value for name, value in options.items() if value is not None}
        stated = self._placement() | stated | self._speculation()
        off = {"speculative_config": None} if self.use_speculative_decoding_if_possible is False else {}
        return stated | {name: _laid_over(stated.get(name), value) for name, value in further.items()} | off

    def explain(self, error: OptionError) -> str:
        """An error of `LLM`, with the fields that stand for the options that it names."""
        named = [(own, name) for own, name in _RENAMED.items() if own in str(error) and getattr(self, name)]
        return str(error) + "".join(f" {own} comes from {name}={getattr(self, name)}." for own, name in named)

    def _check(self) -> None:
        for name in _COUNTS:
            if (value := getattr(self, name)) is not None and not (isinstance(value, Integral) and int(value) > 0):
                raise OptionError(f"{name} must be an integer of at least 1, not {value!r}.")
        for name in _SWITCHES:
            if not isinstance(value := getattr(self, name), bool | None):
                raise OptionError(f"{name} must be True or False, not {value!r}.")
        if not isinstance(self.seed, Integral | None):
            raise OptionError(f"seed must be an integer, not {self.seed!r}.")
        if (self.npu_queue_limit or 1) > 2:
            raise OptionError(
                f"npu_queue_limit={self.npu_queue_limit} is not supported. 1 or 2 steps can be in flight."
            )
        if self.packing_type != "IDENTITY":
            raise OptionError(f"packing_type={self.packing_type!r} is not supported; leave it at 'IDENTITY'.")

    def _placement(self) -> dict[str, Any]:
        if self.devices is None:
            return {}
        given = self.devices if isinstance(self.devices, list | tuple) else str(self.devices).split(",")
        names = [str(name).strip() for name in given]
        if names in (["cpu"], ["cpu:0"]):
            return {"device": "cpu"}
        if not names or not all(name.removeprefix("cuda:").isdecimal() for name in names):
            raise OptionError(f"devices={self.devices!r} is not supported. Give 'cpu', or GPUs as in 'cuda:0,cuda:1'.")
        return {"devices": names, "data_parallel_size": len(names)}

    def _speculation(self) -> dict[str, Any]:
        if self.use_speculative_decoding_if_possible is False:
            return {}
        if (draft_blocks := self.speculative_model_paged_attention_num_blocks) and not self.speculative_model:
            raise OptionError("speculative_model_paged_attention_num_blocks needs speculative_model. Leave it unset.")
        if not (self.num_speculative_tokens or self.speculative_model):
            return {}
        config = {
            "decoding_type": "DraftTarget" if self.speculative_model else "NGram",
            "speculative_model": self.speculative_model,
            "max_draft_len": self.num_speculative_tokens,
            "max_cache_tokens": draft_blocks and draft_blocks * _KV_BLOCK_SIZE,
        }
        return {"speculative_config": {name: value for name, value in config.items() if value}}


class AsyncEngineArgs(EngineArgs):
    """The same fields, for `AsyncLLMEngine`."""

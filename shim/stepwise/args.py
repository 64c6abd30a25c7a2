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


def _parse_bool(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text!r}")
    return text.lower() in ("true", "1")


def _flag(kind: Callable[[str], Any], summary: str, default: Any = None) -> Any:
    """Returns a dataclass field whose metadata are the keywords of its command-line flag."""
    metadata = {"type": kind, "help": summary, "default": default}
    if kind is _parse_bool:  # The flag alone means true.
        metadata |= {"nargs": "?", "const": True, "metavar": "BOOL"}
    return field(default=default, metadata=metadata)


def _merge_option(own: Any, given: Any) -> Any:
    """Returns the `given` value of an option, merged over the one that the fields have set.

    A `kv_cache_config`, say, keeps what the fields have put in it, unless it sets the same key.
    """
    if not isinstance(own, dict):
        return given
    if hasattr(given, "model_dump"):
        given = given.model_dump(exclude_unset=True) | given.model_dump(include={"decoding_type"})
    if isinstance(given, Mapping):
        return own | dict(given)
    return given


@dataclass
class EngineArgs:
    """The options of `LLMEngine`, under Furiosa's names. Each field's help text says what it means.

    A field that is left unset takes its value from the `AD_*` variables, or else is chosen to fit.
    """

    model: str | os.PathLike[str] = field(
        metadata={"required": True, "help": "a Hub name, a checkpoint or an artifact"}
    )
    num_speculative_tokens: int | None = _flag(int, "turns speculation on, with drafts of up to this length")
    use_speculative_decoding_if_possible: bool = _flag(_parse_bool, "false turns speculation off", True)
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
    is_offline: bool | None = _flag(_parse_bool, f"report on a request every {_OFFLINE_STREAM_INTERVAL} tokens only")
    speculative_model_paged_attention_num_blocks: int | None = _flag(int, "blocks in the draft model's KV cache")
    packing_type: str = _flag(str, "only IDENTITY", "IDENTITY")
    speculative_model: str | os.PathLike[str] | None = _flag(str, "a draft model (default: drafts from n-grams)")

    @classmethod
    def add_cli_args(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each field to the parser, and returns the parser."""
        for each in fields(cls):
            parser.add_argument(f"--{each.name.replace('_', '-')}", **each.metadata)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the fields from parsed flags. Other attributes of `args` are ignored."""
        return cls(**{each.name: getattr(args, each.name) for each in fields(cls) if hasattr(args, each.name)})

    def llm_options(self, **further: Any) -> dict[str, Any]:
        """Returns the keywords of `LLM` for all fields but `seed`, which belongs to the engine.

        Args:
            **further: More keywords of `LLM`. They override the fields.

        Raises:
            OptionError: If a field is invalid or unsupported.
        """
        self._check()
        options = self._placement() | self._plain_options() | self._speculation()
        for name, value in further.items():
            options[name] = _merge_option(options.get(name), value)
        if self.use_speculative_decoding_if_possible is False:
            options["speculative_config"] = None
        return options

    def explain(self, error: OptionError) -> str:
        """Returns the message of an error of `LLM`, with the fields that stand for the options that it names."""
        message = str(error)
        for option, field_name in _RENAMED.items():
            value = getattr(self, field_name)
            if value and option in str(error):
                message += f" {option} comes from {field_name}={value}."
        return message

    def _plain_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {
            "model": self.model,
            "tokenizer": self.tokenizer,
            "tokenizer_mode": self.tokenizer_mode,
            "cache_dir": self.cache_dir,
            "backend": self.backend,
            "data_parallel_size": self.data_parallel_size,
            "max_batch_size": self.max_processing_samples,
            "spare_blocks_ratio": self.spare_blocks_ratio,
        }
        if self.paged_attention_num_blocks:
            max_tokens = self.paged_attention_num_blocks * _KV_BLOCK_SIZE
            options["kv_cache_config"] = {"max_tokens": max_tokens, "tokens_per_block": _KV_BLOCK_SIZE}
        if self.npu_queue_limit:
            options["disable_overlap_scheduler"] = self.npu_queue_limit == 1
        if self.is_offline:
            options["stream_interval"] = _OFFLINE_STREAM_INTERVAL
        return {name: value for name, value in options.items() if value is not None}

    def _check(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) > 0):
                raise OptionError(f"{name} must be an integer of at least 1, not {value!r}.")
        for name in _SWITCHES:
            value = getattr(self, name)
            if not isinstance(value, bool | None):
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
        if isinstance(self.devices, list | tuple):
            names = [str(device).strip() for device in self.devices]
        else:
            names = [name.strip() for name in str(self.devices).split(",")]
        if names in (["cpu"], ["cpu:0"]):
            return {"device": "cpu"}
        if not names or not all(name.removeprefix("cuda:").isdecimal() for name in names):
            raise OptionError(f"devices={self.devices!r} is not supported. Give 'cpu', or GPUs as in 'cuda:0,cuda:1'.")
        return {"devices": names, "data_parallel_size": len(names)}

    def _speculation(self) -> dict[str, Any]:
        if self.use_speculative_decoding_if_possible is False:
            return {}
        num_draft_blocks = self.speculative_model_paged_attention_num_blocks
        if num_draft_blocks and not self.speculative_model:
            raise OptionError("speculative_model_paged_attention_num_blocks needs speculative_model. Leave it unset.")
        if not (self.num_speculative_tokens or self.speculative_model):
            return {}
        config: dict[str, Any] = {"decoding_type": "NGram"}
        if self.speculative_model:
            config = {"decoding_type": "DraftTarget", "speculative_model": self.speculative_model}
        if self.num_speculative_tokens:
            config["max_draft_len"] = self.num_speculative_tokens
        if num_draft_blocks:
            config["max_cache_tokens"] = num_draft_blocks * _KV_BLOCK_SIZE
        return {"speculative_config": config}


class AsyncEngineArgs(EngineArgs):
    """The same fields, for `AsyncLLMEngine`."""

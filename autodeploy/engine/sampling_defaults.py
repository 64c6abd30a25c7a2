"""The values that a request takes for the sampling fields that it leaves unset."""

import logging
import random
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from autodeploy.config.llm_args import LlmArgs
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import OptionError, suggestion

logger = logging.getLogger(__name__)

# The keys of generation_config.json that are read, each with its field of `SamplingParams`.
_FIELDS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
}


class SamplingDefaults:
    """Applies the options `generation_config`, `override_generation_config` and `seed` to requests.

    Args:
        fields: The default of each field of `SamplingParams` that has one.
        seed: The option of that name.
    """

    def __init__(self, fields: Mapping[str, Any] | None = None, seed: int | None = None) -> None:
        self.fields = dict(fields or {})
        self._seeds = None if seed is None else random.Random(seed)

    @classmethod
    def from_options(cls, args: LlmArgs, of_model: Mapping[str, Any] | None) -> Self:
        """Reads and checks the defaults that the options ask for.

        Args:
            args: The options.
            of_model: The model's own generation config. It is None for an artifact that was saved without one.

        Raises:
            OptionError: The config is missing, or has a value that no request could have.
            CheckpointError: Its file is damaged.
        """
        for key in args.override_generation_config.keys() - _FIELDS.keys():
            raise OptionError(f"override_generation_config cannot set {key!r}.{suggestion(key, _FIELDS)}")
        config = {**_chosen_config(args, of_model), **args.override_generation_config}
        fields = {name: config[key] for key, name in _FIELDS.items() if config.get(key) is not None}
        try:
            SamplingParams(**fields)
        except OptionError as error:
            reason = str(error).removeprefix("SamplingParams.")
            raise OptionError(f"In the generation config, {reason} Set it in override_generation_config.") from None
        if fields:
            logger.info("Requests have the sampling defaults %s.", fields)
        return cls(fields, args.seed)

    def applied_to(self, params: SamplingParams | None) -> SamplingParams:
        """Returns a copy of the params with the defaults in place of None. The copy is checked like a new object."""
        if params is None:
            return SamplingParams(**self.fields)
        unset = {name: value for name, value in self.fields.items() if getattr(params, name) is None}
        return replace(params, **unset)

    def seed_for(self, params: SamplingParams) -> int | None:
        """Returns a request's own seed. One that samples without a seed draws the next from the option `seed`."""
        if params.seed is None and self._seeds and not params.is_greedy:
            return self._seeds.getrandbits(63)
        return params.seed


def _chosen_config(args: LlmArgs, of_model: Mapping[str, Any] | None) -> Mapping[str, Any]:
    source = args.generation_config
    if source in (None, "trtllm", "vllm"):
        return {}
    if source != "auto":
        return _read_config(str(source))
    if of_model is None:
        raise OptionError(
            f"The artifact {args.model!r} was saved without its generation config. Build it again, or give"
            " generation_config the folder of its checkpoint."
        )
    return of_model


def _read_config(folder: str) -> dict[str, Any]:
    from autodeploy.store import hub  # It is slow to import.

    path = Path(folder, "generation_config.json").expanduser()
    if not path.is_file():
        raise OptionError(f"generation_config={folder!r} is neither 'auto' nor a folder with a generation_config.json.")
    return hub.read_json(path)

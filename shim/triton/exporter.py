"""The object that PyTriton's `bind` takes a model from."""

import os
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy

import autodeploy
from autodeploy.config.lora_request import LoRARequest
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import CheckpointError, InvalidRequestError, OptionError, suggestion
from autodeploy.shim.triton import tensors

if TYPE_CHECKING:
    from autodeploy import LLM


class _Options(NamedTuple):
    max_output_len: int = 64
    top_k: int = 1
    top_p: float = 0.1
    temperature: float = 1.0
    lora_model_name: str | None = None

    def sampling_params(self) -> SamplingParams:
        try:
            return SamplingParams(
                max_tokens=self.max_output_len, top_k=self.top_k, top_p=self.top_p, temperature=self.temperature
            )
        except OptionError as error:
            reason = str(error).removeprefix("SamplingParams.").replace("max_tokens", "max_output_len")
            raise InvalidRequestError(reason) from None


_DEFAULT = _Options()


class TritonExporter:
    """`model` is the `LLM`, once `export` has made it."""

    def __init__(self) -> None:
        self.model: LLM | None = None
        self.lora_models: dict[str, str | os.PathLike[str]] = {}

    def export(self, model: str | os.PathLike[str], enable_lora: bool = False, **options: Any) -> None:
        """Deploys the model, in place of any other. `options` are keywords of `LLM`."""
        if (Path(model) / "context").is_dir() and not (Path(model) / "config.json").exists():
            raise CheckpointError(f"{os.fspath(model)!r} is a NeMo checkpoint. Convert it with NeMo's export_ckpt.")
        self.shutdown()
        if enable_lora:  # False would contradict a `lora_config`, or hide a variable.
            options["enable_lora"] = True
        self.model = autodeploy.LLM(model, **options)
        try:
            for name, path in self.lora_models.items():
                self.model.load_adapter(name, path)
        except BaseException:
            self.shutdown()
            raise

    def add_lora_models(self, lora_model_name: str, lora_model: str | os.PathLike[str]) -> None:
        """`lora_model` is a PEFT folder or a Hub name. It is checked now, or else by `export`."""
        if not lora_model_name:
            raise OptionError("lora_model_name is empty, which stands for the model with no adapter. Give a name.")
        if self.model:
            self.model.load_adapter(lora_model_name, lora_model)
        self.lora_models[lora_model_name] = lora_model

    def forward(
        self,
        input_texts: Sequence[str],
        max_output_len: int = _DEFAULT.max_output_len,
        top_k: int = _DEFAULT.top_k,
        top_p: float = _DEFAULT.top_p,
        temperature: float = _DEFAULT.temperature,
        lora_model_name: str | None = None,
    ) -> list[str]:
        """The completion of each text."""
        options = _Options(max_output_len, top_k, top_p, temperature, lora_model_name)
        return self._complete([(x, options) for x in ([input_texts] if isinstance(input_texts, str) else input_texts)])

    @property
    def get_triton_input(self) -> tuple[Any, ...]:
        return tensors.inputs()

    @property
    def get_triton_output(self) -> tuple[Any, ...]:
        return tensors.outputs()

    def triton_infer_fn(self, requests: Sequence[tensors.Tensors]) -> list[dict[str, numpy.ndarray]]:
        """A response for each request. A failure is raised, and PyTriton sends it as the error of all of them."""
        rows = [tensors.read_request(request) for request in requests]
        texts = iter(self._complete([(prompt, _Options(**stated)) for each in rows for prompt, stated in each]))
        return [tensors.write_response(request, list(islice(texts, request["prompts"].size))) for request in requests]

    def shutdown(self) -> None:
        """Frees the model. The names of the adapters stay, for the next `export`."""
        if self.model:
            self.model.shutdown()
            self.model = None

    def _complete(self, jobs: list[tuple[str, _Options]]) -> list[str]:
        if not (llm := self.model):
            raise InvalidRequestError("There is no model yet. Call export() first.")
        results = llm.generate(
            [{"prompt": prompt} for prompt, _ in jobs],
            [options.sampling_params() for _, options in jobs],
            lora_request=[_adapter(llm, options.lora_model_name) for _, options in jobs],
            use_tqdm=False,
        )
        return [result.outputs[0].text for result in results]


def _adapter(llm: "LLM", name: str | None) -> LoRARequest | None:
    known = llm.adapters
    if name and name not in known:
        hint = suggestion(name, known) or " Add it with add_lora_models, or with --lora."
        raise InvalidRequestError(f"lora_model_name {name!r} is not known.{hint}")
    return known[name] if name else None

"""The exporter, which supplies what PyTriton's `bind` needs: the tensors and the inference function."""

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
    """The options for one prompt, with NeMo's defaults."""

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
    """Serves a model through Triton Inference Server, with the interface of NeMo's exporter.

    Call `export`, and then give `triton_infer_fn`, `get_triton_input` and `get_triton_output` to PyTriton's `bind`.

    Attributes:
        model: The `LLM`, once `export` has created it.
        lora_models: The folder or Hub name of each LoRA adapter, by its name.
    """

    def __init__(self) -> None:
        self.model: LLM | None = None
        self.lora_models: dict[str, str | os.PathLike[str]] = {}

    def export(self, model: str | os.PathLike[str], enable_lora: bool = False, **options: Any) -> None:
        """Loads a model, in place of any earlier one, together with the adapters that have been added.

        Args:
            model: A Hub name or a folder.
            enable_lora: Whether requests may use LoRA adapters.
            **options: Further keywords of `LLM`.

        Raises:
            CheckpointError: The model is a NeMo checkpoint, or it or an adapter cannot be read.
        """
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
        """Adds a LoRA adapter. It is checked now if a model is loaded, and otherwise by `export`.

        Args:
            lora_model_name: The name by which requests choose it.
            lora_model: A PEFT folder or a Hub name.
        """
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
        """Completes texts in this process, without a server.

        Args:
            input_texts: The prompts.
            max_output_len: The most tokens to generate for each.
            top_k: As in `SamplingParams`. The default of 1 is greedy.
            top_p: As in `SamplingParams`.
            temperature: As in `SamplingParams`.
            lora_model_name: The adapter to use. None or an empty name means the base model.

        Returns:
            The completion of each prompt.
        """
        options = _Options(max_output_len, top_k, top_p, temperature, lora_model_name)
        if isinstance(input_texts, str):
            input_texts = [input_texts]
        return self._complete([(text, options) for text in input_texts])

    @property
    def get_triton_input(self) -> tuple[Any, ...]:
        """The input tensors, for the `inputs` of PyTriton's `bind`."""
        return tensors.inputs()

    @property
    def get_triton_output(self) -> tuple[Any, ...]:
        """The output tensors, for the `outputs` of PyTriton's `bind`."""
        return tensors.outputs()

    def triton_infer_fn(self, requests: Sequence[tensors.Tensors]) -> list[dict[str, numpy.ndarray]]:
        """Answers a batch of Triton requests. This is the `infer_func` for PyTriton's `bind`.

        Args:
            requests: The input tensors of each request, by name.

        Returns:
            The output tensors of each request.

        Raises:
            RequestError: Any of the requests failed. PyTriton sends this as the error of all of them.
        """
        jobs = []
        for request in requests:
            for prompt, options in tensors.read_request(request):
                jobs.append((prompt, _Options(**options)))
        texts = iter(self._complete(jobs))
        responses = []
        for request in requests:
            own_texts = list(islice(texts, request["prompts"].size))
            responses.append(tensors.write_response(request, own_texts))
        return responses

    def shutdown(self) -> None:
        """Frees the model. The names of the adapters stay, for the next `export`."""
        if self.model:
            self.model.shutdown()
            self.model = None

    def _complete(self, jobs: list[tuple[str, _Options]]) -> list[str]:
        llm = self.model
        if not llm:
            raise InvalidRequestError("There is no model yet. Call export() first.")
        results = llm.generate(
            [{"prompt": prompt} for prompt, _ in jobs],
            [options.sampling_params() for _, options in jobs],
            lora_request=[_adapter(llm, options.lora_model_name) for _, options in jobs],
            use_tqdm=False,
        )
        return [result.outputs[0].text for result in results]


def _adapter(llm: "LLM", name: str | None) -> LoRARequest | None:
    if not name:
        return None
    known = llm.adapters
    if name not in known:
        hint = suggestion(name, known) or " Add it with add_lora_models, or with --lora."
        raise InvalidRequestError(f"lora_model_name {name!r} is not known.{hint}")
    return known[name]

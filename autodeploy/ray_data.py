"""A stage of Ray Data that generates an answer for each row. docs/serving/ray.md describes how to use it."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyarrow

from autodeploy.config.llm_args import LlmArgs, explicit_options
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.distributed.ray_cluster import cluster_has_gpus, join_cluster, rank_resources
from autodeploy.errors import InvalidRequestError, OptionError, RequestError
from autodeploy.llm import LLM
from autodeploy.llmapi.result import RequestOutput

if TYPE_CHECKING:
    from ray.data import Dataset

__all__ = ["Generate", "generate"]

_PROMPT_COLUMNS = ("prompt", "messages", "prompt_token_ids")
_RESULT_COLUMNS = {
    "generated_text": pyarrow.large_string(),
    "finish_reason": pyarrow.string(),
    "num_input_tokens": pyarrow.int64(),
    "num_generated_tokens": pyarrow.int64(),
    "error": pyarrow.string(),
}
_ROWS_PER_BATCH = 128
_BATCHES_AT_ONCE = 4  # Together they are twice what a GPU runs by default.


class Generate:
    """The class to give to `map_batches`, with `batch_format="pyarrow"`. Each of its actors has an `LLM`.

    A row has one of the columns `prompt`, `messages` and `prompt_token_ids`, and may have a dict of `sampling_params`.
    It gains `generated_text`, `finish_reason`, `num_input_tokens` and `num_generated_tokens`, or else an `error`.

    Args:
        model: As for `LLM`.
        sampling_params: The fields of `SamplingParams` for all rows. A row's own override them.
        **options: The other keywords of `LLM`.
    """

    def __init__(self, model: str, sampling_params: Mapping[str, Any] | None = None, **options: Any) -> None:
        self._fields = dict(sampling_params or {})
        _one_answer(self._fields)
        self.llm = LLM(model, **options)

    async def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        """Answers a batch. Calls may overlap, so that the engine need not wait for the longest answer of each."""
        if not isinstance(batch, pyarrow.Table):
            raise OptionError('Give map_batches batch_format="pyarrow".')
        columns = [name for name in _PROMPT_COLUMNS if name in batch.column_names]
        if not columns:
            raise OptionError(f"The rows need one of the columns {_PROMPT_COLUMNS}, and have {batch.column_names}.")
        for name in _RESULT_COLUMNS.keys() & batch.column_names:
            raise OptionError(f"The rows already have a column {name!r}. Rename it or drop it.")
        if "sampling_params" in batch.column_names:
            columns.append("sampling_params")
        results = await asyncio.gather(*map(self._answer, batch.select(columns).to_pylist()))
        for name, kind in _RESULT_COLUMNS.items():
            batch = batch.append_column(name, pyarrow.array([result.get(name) for result in results], kind))
        return batch

    async def _answer(self, row: dict[str, Any]) -> dict[str, Any]:
        try:
            result = await (await asyncio.to_thread(self._submit, _without_nulls(row)))
        except (RequestError, OptionError) as error:
            if self.llm.failure:  # That is no fault of the row.
                raise
            return {"error": str(error)}
        (output,) = result.outputs
        return {
            "generated_text": output.text,
            "finish_reason": output.finish_reason,
            "num_input_tokens": len(result.prompt_token_ids),
            "num_generated_tokens": output.length,
        }

    def _submit(self, row: dict[str, Any]) -> RequestOutput:
        own_fields = row.pop("sampling_params", {})
        if not isinstance(own_fields, dict):
            raise InvalidRequestError(f"sampling_params must be a dict, not {type(own_fields).__name__}.")
        if len(row) != 1:
            raise InvalidRequestError(f"The row needs a value in exactly one of the columns {_PROMPT_COLUMNS}.")
        return self.llm.generate_async(row, _one_answer(self._fields | own_fields))


def generate(
    dataset: "Dataset",
    model: str,
    sampling_params: Mapping[str, Any] | None = None,
    *,
    num_replicas: int = 1,
    **options: Any,
) -> "Dataset":
    """Adds `Generate` to a dataset, with the resources that its ranks need and with batches that overlap.

    Args:
        dataset: Its rows are those that `Generate` takes.
        model: As for `LLM`.
        sampling_params: The fields of `SamplingParams` for all rows.
        num_replicas: The number of actors, each with a copy of the model.
        **options: The other keywords of `LLM`.

    Raises:
        OptionError: If an option is not valid. No actor has started then.
    """
    _one_answer(sampling_params or {})
    args = LlmArgs(model=model, **options)
    if args.data_parallel_size > 1:
        raise OptionError("On Ray Data, num_replicas takes the place of data_parallel_size.")
    ray = join_cluster()
    resources = rank_resources(args, cluster_has_gpus())
    placed = {"device": "cuda" if "GPU" in resources else "cpu", "orchestrator_type": "ray"}
    pool = ray.data.ActorPoolStrategy(
        size=num_replicas,
        max_concurrent_calls_per_actor=_BATCHES_AT_ONCE,
        max_tasks_in_flight_per_actor=2 * _BATCHES_AT_ONCE,
    )
    return dataset.map_batches(
        Generate,
        fn_constructor_kwargs=explicit_options(args) | placed | {"sampling_params": sampling_params},
        batch_format="pyarrow",
        batch_size=max(_ROWS_PER_BATCH, (args.max_batch_size or 0) // 2),
        compute=pool,
        num_cpus=resources["CPU"],
        num_gpus=resources.get("GPU", 0),
    )


def _one_answer(fields: Mapping[str, Any]) -> SamplingParams:
    """Returns the params with these fields, unless they ask for what the result has no column for."""
    try:
        params = SamplingParams(**fields)
    except TypeError as error:
        raise OptionError(f"sampling_params: {error}.") from None
    has_logits = params.return_context_logits or params.return_generation_logits
    if params.n > 1 or params.logprobs is not None or params.prompt_logprobs is not None or has_logits:
        raise OptionError("A row gets one text. Leave n, logprobs, prompt_logprobs and the logits unset.")
    return params


def _without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Drops the nulls with which Arrow gives every dict of a column the keys of all."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [cleaned(item) for item in value]
        return value

    return cleaned(row)

"""The methods and routes of the BentoML service."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any

from autodeploy.errors import InvalidRequestError, OptionError
from autodeploy.shim.openllm import config
from autodeploy.shim.openllm.extras import requires_extra
from autodeploy.shim.openllm.llm import LLM
from autodeploy.shim.openllm.running_request import start_in_thread

with requires_extra("bentoml", "bentoml"):
    import bentoml
    from bentoml.exceptions import InvalidArgument

Options = dict[str, Any] | None


class Routes:
    """The API of the BentoML service. A subclass sets `llm`.

    The methods are async, so that one worker puts many requests into a batch.
    """

    llm: LLM

    def __init__(self) -> None:
        self._engine = self.llm.engine  # A worker is ready only once the model is loaded.

    @bentoml.on_shutdown
    def shutdown(self) -> None:
        self.llm.shutdown()

    def __is_alive__(self) -> bool:
        return self._engine.failure is None

    @bentoml.api(route="/v1/generate")
    async def generate(
        self, prompt: str, llm_config: Options = None, adapter_name: str | None = None
    ) -> dict[str, Any]:
        records = await self._records(prompt, {"llm_config": llm_config, "adapter_name": adapter_name})
        return {"responses": records, "configuration": self.llm.config | config.normalize(llm_config or {})}

    @bentoml.api(route="/v1/generate_one")
    async def generate_one(
        self, prompt: str, stop: list[str], llm_config: Options = None, adapter_name: str | None = None
    ) -> list[dict[str, str]]:
        records = await self._records(prompt, {"llm_config": llm_config, "adapter_name": adapter_name, "stop": stop})
        return [{"generated_text": record["text"]} for record in records]

    @bentoml.api(route="/v1/generate_stream")
    async def generate_iterator(
        self, prompt: str, llm_config: Options = None, adapter_name: str | None = None
    ) -> AsyncGenerator[str, None]:
        """Streams a completion. Each item is the text that is new."""
        attrs = {"llm_config": llm_config, "adapter_name": adapter_name}
        sent = 0
        with _as_bad_request(), await start_in_thread(self.llm._start, prompt, attrs, True) as request:
            async for record in request:
                new_text = record["text"][sent:]
                if new_text:
                    sent += len(new_text)
                    yield new_text

    @bentoml.api(route="/v1/predict")
    async def predict(self, prompt: str, llm_config: Options = None, adapter_name: str | None = None) -> dict[str, Any]:
        """Calls the model, through the hooks of its class."""
        attrs = dict(llm_config or {})
        if adapter_name is not None:
            attrs["adapter_name"] = adapter_name
        for name in ("self", "prompt", "generation_result"):  # The hooks' own arguments.
            if name in attrs:
                raise InvalidArgument(f"Unknown generation option {name!r}.")
        with _as_bad_request():
            prompt, for_generate, for_postprocess = self.llm.sanitize_parameters(prompt, **attrs)
            records = await self._records(prompt, for_generate)
            return {"result": self.llm.postprocess_generate(prompt, records, **for_postprocess)}

    @bentoml.api(route="/v1/embeddings")
    async def embeddings(self, prompts: list[str], /) -> dict[str, Any]:
        with _as_bad_request():
            return await asyncio.to_thread(self.llm.embeddings, prompts)

    @bentoml.api(route="/v1/metadata")
    def metadata(self) -> dict[str, Any]:
        params = self.llm.identifying_params
        return {
            "model_id": self.llm.model_id,
            "model_name": self.llm.llm_type,
            "tag": params["tag"],
            "configuration": params["configuration"],
            "adapters": list(params["adapters"]),
        }

    async def _records(self, prompt: str, attrs: dict[str, Any]) -> list[dict[str, Any]]:
        with _as_bad_request(), await start_in_thread(self.llm._start, prompt, attrs) as request:
            return await request.wait_async()


@contextmanager
def _as_bad_request() -> Iterator[None]:
    """Turns the caller's mistakes into a 400 with their message. BentoML hides any other error behind a 500."""
    try:
        yield
    except (OptionError, InvalidRequestError) as error:
        raise InvalidArgument(str(error)) from None

"""/v1/embeddings."""

import base64
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from autodeploy.serve import fields
from autodeploy.serve.body import BodyRoute
from autodeploy.serve.errors import ApiError
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import Encoded, LargeJsonResponse
from autodeploy.serve.limits import Name
from autodeploy.serve.pooled_inputs import run_inputs
from autodeploy.serve.protocol import Prompts, RequestBody, as_batch
from autodeploy.serve.service import CurrentService

_MANY_TEXTS = 16  # Encoding more vectors than this is slow work.
_OPTIONS = {
    "dimensions",
    "pooling",
    "normalize",
    "prompt_name",
    "truncate",
    "truncate_prompt_tokens",
}  # Of `LLM.embed`.

router = APIRouter(route_class=BodyRoute)


class EmbeddingRequest(RequestBody):
    """The body of POST /v1/embeddings."""

    unsupported = fields.UNSUPPORTED_IN_EMBEDDINGS

    input: Prompts
    model: Name | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    user: str | None = None
    # Beyond OpenAI's, as in `LLM.embed`.
    pooling: Name | None = None
    normalize: bool | None = None
    prompt_name: Name | None = None
    truncate: bool = False
    truncate_prompt_tokens: int | None = None


@router.post("/v1/embeddings")
async def embeddings(request: EmbeddingRequest, service: CurrentService) -> Response:
    """Embeds one text or several."""
    texts = as_batch(request.input)
    options = request.model_dump(include=_OPTIONS)
    if not all(texts):
        raise ApiError(400, "input is empty, or has an empty item.", "input")
    generation = await run_inputs(service, request.model, texts, partial(Generation.submit_embedding, **options), len)
    is_slow = len(texts) > _MANY_TEXTS
    return await service.run_in_thread(lambda: _reply(generation, request.encoding_format), is_slow)


def _reply(generation: Generation, encoding_format: str) -> Response:
    data = [
        {"object": "embedding", "index": index, "embedding": _encode(result.embedding, encoding_format)}
        for index, result in enumerate(generation.results)
    ]
    num_tokens = generation.usage()["prompt_tokens"]
    usage = {"prompt_tokens": num_tokens, "total_tokens": num_tokens}
    return LargeJsonResponse({"object": "list", "data": data, "model": generation.model_name, "usage": usage})


def _encode(vector: Any, encoding_format: str) -> str | Encoded:
    if encoding_format == "base64":
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
    return Encoded.of(vector.tolist())

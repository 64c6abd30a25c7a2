"""/v1/embeddings."""

import base64
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from autodeploy.serve.conversation import LONG_TEXT
from autodeploy.serve.errors import ApiError
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import LargeJsonResponse
from autodeploy.serve.protocol import Body, Items, TokenIds, as_batch
from autodeploy.serve.service import CurrentService

_MANY_TEXTS = 16  # Encoding more vectors than this is slow work.

router = APIRouter()


class EmbeddingRequest(Body):
    """The body of POST /v1/embeddings."""

    model_config = ConfigDict(extra="forbid")

    input: str | TokenIds | Items[str] | Items[TokenIds]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    user: str | None = None
    # Beyond OpenAI's, as in `LLM.embed`.
    pooling: str | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    truncate: bool = False


@router.post("/v1/embeddings")
async def embeddings(request: EmbeddingRequest, service: CurrentService) -> Response:
    """Embeds one text or several."""
    texts = as_batch(request.input)
    options = request.model_dump(exclude={"input", "model", "encoding_format", "user"})
    if not all(texts):
        raise ApiError(400, "input is empty, or has an empty item.", "input")
    generation = service.admit(len(texts), request.model)

    def submit() -> None:
        for text in texts:
            generation.submit_embedding(text, **options)

    await service.run_in_thread(submit, is_slow=sum(map(len, texts)) >= LONG_TEXT)
    async for _ in generation:
        pass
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


def _encode(vector: Any, encoding_format: str) -> str | list[float]:
    if encoding_format == "base64":
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
    return vector.tolist()

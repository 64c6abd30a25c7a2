"""/v1/embeddings."""

import base64
from typing import Any, Literal

from fastapi import APIRouter, Response
from pydantic import ConfigDict, Field

from autodeploy.serve.conversation import LONG_TEXT
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import LargeJsonResponse
from autodeploy.serve.protocol import Body, Items, TokenIds, as_batch
from autodeploy.serve.service import CurrentService

router = APIRouter()


class EmbeddingRequest(Body):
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
    texts = as_batch(request.input)
    options = request.model_dump(exclude={"input", "model", "encoding_format", "user"})
    if not all(texts):
        raise ApiError(400, "input is empty, or has an empty item.", "input")
    generation = service.admit(len(texts), request.model)

    def submit() -> None:
        for text in texts:
            generation.start(lambda text=text: service.llm.embed_async(text, lora_request=generation.lora, **options))  # type: ignore[misc]

    await service.run_in_thread(submit, sum(map(len, texts)) >= LONG_TEXT)
    async for _ in generation:
        pass

    def encoded(vector: Any) -> Any:
        is_text = request.encoding_format == "base64"
        return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode() if is_text else vector.tolist()

    def answer() -> Response:
        vectors = (encoded(result.embedding) for result in generation.results)
        count = generation.usage()["prompt_tokens"]
        data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
        usage = {"prompt_tokens": count, "total_tokens": count}
        return LargeJsonResponse({"object": "list", "data": data, "model": generation.model_name, "usage": usage})

    return await service.run_in_thread(answer, len(texts) > 16)

"""/v1/rerank in the shape of Cohere and Jina, and vLLM's /v1/score and /classify."""

import time
import uuid
from functools import partial
from typing import Annotated, Any, cast

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from autodeploy.inputs.scoring import as_texts, check_one_label, make_pairs
from autodeploy.llmapi.scoring_output import Classification, ScoringOutput, rank
from autodeploy.serve import fields, limits
from autodeploy.serve.body import BodyRoute
from autodeploy.serve.errors import ApiError
from autodeploy.serve.fields import Unsupported
from autodeploy.serve.generation import Generation
from autodeploy.serve.json_response import Encoded, LargeJsonResponse
from autodeploy.serve.limits import Name, at_most
from autodeploy.serve.pooled_inputs import run_inputs
from autodeploy.serve.protocol import Body, Items, Prompts, RequestBody, as_batch
from autodeploy.serve.service import CurrentService, Service

_MANY_RESULTS = 64  # Encoding more than this is slow work.
_CLASSIFY_OPTIONS = {"use_activation", "truncate", "truncate_prompt_tokens"}
_SCORE_OPTIONS = _CLASSIFY_OPTIONS | {"instruction", "prompt_name"}

_UNSUPPORTED = fields.UNSUPPORTED | {
    **dict.fromkeys(("messages", "chat_template"), Unsupported()),
    **dict.fromkeys(("chat_template_kwargs", "mm_processor_kwargs"), Unsupported(neutral=({},))),
    **dict.fromkeys(("activation", "softmax"), Unsupported("Use use_activation.")),
    "add_special_tokens": Unsupported(neutral=(True,)),
    "truncation_side": Unsupported("Truncation keeps the start of a text.", ("right",)),
    "cache_salt": Unsupported(),
}
_UNSUPPORTED_IN_RERANK = _UNSUPPORTED | {
    "rank_fields": Unsupported("Join the fields into one text.", (["text"],)),
    "max_chunks_per_doc": Unsupported("Split a long document into several.", (1,)),
    "truncation": Unsupported("Use truncate.", (True,)),
    "top_k": Unsupported("Use top_n."),
    "relevant_spans": Unsupported(),
    "return_embeddings": Unsupported(neutral=(False,)),
}

Texts = Annotated[str | Items[str], at_most(limits.MAX_PROMPTS)]

router = APIRouter(route_class=BodyRoute)


class _ScoringRequest(RequestBody):
    unsupported = _UNSUPPORTED

    model: Name | None = None
    use_activation: bool = True
    truncate: bool = False
    truncate_prompt_tokens: int | None = None


class ClassifyRequest(_ScoringRequest):
    """The body of POST /classify."""

    input: Prompts


class _PairsRequest(_ScoringRequest):
    instruction: Annotated[str, Field(max_length=limits.MAX_NOTE_LENGTH)] | None = None
    prompt_name: Name | None = None
    max_tokens_per_query: int = Field(0, ge=0)  # As in vLLM, 0 is no limit.
    max_tokens_per_doc: int = Field(0, ge=0)


class ScoreRequest(_PairsRequest):
    """The body of POST /v1/score. vLLM has had several names for its two fields."""

    queries: Texts = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Texts = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))


class Document(Body):
    """A document as an object. As with Cohere, only its text is ranked."""

    text: str
    image: None = None  # Jina's, which is refused.


class RerankRequest(_PairsRequest):
    """The body of POST /v1/rerank."""

    unsupported = _UNSUPPORTED_IN_RERANK

    query: str
    documents: Annotated[Items[str | Document], at_most(limits.MAX_PROMPTS)]
    top_n: int = Field(0, ge=0)  # 0 is all.
    return_documents: bool = True
    truncate: bool = True


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank")
async def rerank(request: RerankRequest, service: CurrentService) -> Response:
    """Sorts documents by their relevance to a query."""
    texts = [document if isinstance(document, str) else document.text for document in request.documents]
    generation = await _score_pairs(request, service, [request.query], texts)

    def reply() -> Response:
        results = []
        for ranked in rank(texts, _scores(generation), request.top_n or None):
            result: dict[str, Any] = {"index": ranked.index, "relevance_score": ranked.score}
            if request.return_documents:
                result["document"] = {"text": ranked.document}
            results.append(result)
        meta = {"tokens": {"input_tokens": generation.usage()["prompt_tokens"]}}  # Cohere's place for the usage.
        return _reply("rerank", generation, results=results, meta=meta)

    return await service.run_in_thread(reply, is_slow=len(texts) > _MANY_RESULTS)


@router.post("/v1/score")
@router.post("/score")
async def score(request: ScoreRequest, service: CurrentService) -> Response:
    """Scores one query against each document, or as many queries against one document each."""
    generation = await _score_pairs(request, service, as_texts(request.queries), as_texts(request.documents))

    def reply() -> Response:
        data = [{"index": index, "object": "score", "score": value} for index, value in enumerate(_scores(generation))]
        return _reply("score", generation, data=data)

    return await service.run_in_thread(reply, is_slow=len(generation.results) > _MANY_RESULTS)


@router.post("/classify")
@router.post("/v1/classify")
async def classify(request: ClassifyRequest, service: CurrentService) -> Response:
    """Classifies one text or several, or their tokens."""
    texts = as_batch(request.input)
    if not all(texts):
        raise ApiError(400, "input is empty, or has an empty item.", "input")
    submit = partial(Generation.submit_classification, **request.model_dump(include=_CLASSIFY_OPTIONS))
    generation = await run_inputs(service, request.model, texts, submit, len)

    def reply() -> Response:
        data = [_classification(index, output) for index, output in enumerate(_outputs(generation))]
        return _reply("classify", generation, data=data)

    return await service.run_in_thread(reply, is_slow=len(texts) > _MANY_RESULTS)


async def _score_pairs(
    request: _PairsRequest, service: Service, queries: list[str], documents: list[str]
) -> Generation:
    if not (queries and documents):
        raise ApiError(400, "There is nothing to score. Give at least one query and one document.", "documents")
    check_one_label(service.llm.labels or ())
    options = request.model_dump(include=_SCORE_OPTIONS)
    options["max_tokens_per_query"] = request.max_tokens_per_query or None
    options["max_tokens_per_doc"] = request.max_tokens_per_doc or None
    submit = partial(Generation.submit_pair, **options)
    pairs = make_pairs(queries, documents)
    return await run_inputs(service, request.model, pairs, submit, lambda pair: sum(map(len, pair)))


def _outputs(generation: Generation) -> list[ScoringOutput]:
    return cast(list[ScoringOutput], generation.results)


def _scores(generation: Generation) -> list[float]:
    return [output.scores.item() for output in _outputs(generation)]


def _classification(index: int, output: ScoringOutput) -> Encoded:
    result = output.classification
    item = {"index": index, "num_classes": len(output.labels), **vars(result)}
    if not isinstance(result, Classification) and result.entities:
        item["entities"] = [vars(entity) for entity in result.entities]
    return Encoded.of(item)


def _reply(kind: str, generation: Generation, **content: Any) -> Response:
    num_tokens = generation.usage()["prompt_tokens"]
    head = {"id": f"{kind}-{uuid.uuid4().hex}", "object": "list", "created": int(time.time())}
    usage = {"prompt_tokens": num_tokens, "completion_tokens": 0, "total_tokens": num_tokens}
    return LargeJsonResponse({**head, "model": generation.model_name, **content, "usage": usage})

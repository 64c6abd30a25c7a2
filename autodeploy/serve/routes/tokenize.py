"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import Any

from fastapi import APIRouter, Response

from autodeploy import SamplingParams
from autodeploy.serve.body import BodyRoute
from autodeploy.serve.chat_protocol import TokenizeRequest
from autodeploy.serve.conversation import LONG_TEXT, chat_prompt, is_slow, with_special_tokens
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import JsonResponse
from autodeploy.serve.protocol import DetokenizeRequest
from autodeploy.serve.service import CurrentService

router = APIRouter(route_class=BodyRoute)


@router.post("/tokenize")
async def tokenize(request: TokenizeRequest, service: CurrentService) -> Response:
    """Returns the token ids of a text or a chat."""
    service.admit(1)
    prompt: str | dict[str, Any]
    if request.prompt is None:
        prompt = await chat_prompt(service, request, request.shows_tools)
    else:
        prompt = request.prompt

    def answer() -> Response:
        keep = request.truncate_prompt_tokens
        if isinstance(prompt, dict) and request.add_special_tokens:
            tokens = with_special_tokens(service, prompt)
            if keep:
                tokens = tokens[-keep:]
        else:
            adds_special_tokens = request.add_special_tokens is not False
            params = SamplingParams(add_special_tokens=adds_special_tokens, truncate_prompt_tokens=keep)
            tokens = service.encode(prompt, params)[0]
        body: dict[str, Any] = {"tokens": tokens, "count": len(tokens), "max_model_len": service.llm.args.max_seq_len}
        body["token_strs"] = None
        if request.return_token_strs:
            body["token_strs"] = service.tokenizer.convert_ids_to_tokens(tokens)
        return JsonResponse(body)

    return await service.run_in_thread(answer, is_slow(request) or len(prompt) >= LONG_TEXT)


@router.post("/detokenize")
async def detokenize(request: DetokenizeRequest, service: CurrentService) -> Response:
    """Returns the text of a list of token ids."""
    service.admit(1)

    def answer() -> Response:
        tokenizer = service.tokenizer
        tokens = request.tokens
        size = max(len(tokenizer), service.llm.report.vocab_size)
        for token in tokens:
            if not 0 <= token < size:
                raise ApiError(400, f"tokens has the id {token}, outside the vocabulary (0 to {size - 1}).", "tokens")
        options = {"skip_special_tokens": request.skip_special_tokens, "clean_up_tokenization_spaces": False}
        return JsonResponse({"prompt": tokenizer.decode(tokens, **options)})

    return await service.run_in_thread(answer, len(request.tokens) >= LONG_TEXT)

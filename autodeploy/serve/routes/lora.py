"""The routes that load and unload LoRA adapters, in vLLM's shapes."""

from fastapi import APIRouter, Response
from pydantic import Field

from autodeploy import CheckpointError, OptionError
from autodeploy.serve import fields
from autodeploy.serve.body import BodyRoute
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import JsonResponse
from autodeploy.serve.limits import MAX_ADAPTERS
from autodeploy.serve.protocol import RequestBody
from autodeploy.serve.service import CurrentService, Service

router = APIRouter(route_class=BodyRoute)


class UnloadLoraRequest(RequestBody):
    """The body of POST /v1/unload_lora_adapter."""

    hints = fields.HINTS | {"lora_int_id"}

    lora_name: str = Field(min_length=1, max_length=256)


class LoadLoraRequest(UnloadLoraRequest):
    """The body of POST /v1/load_lora_adapter."""

    unsupported = fields.UNSUPPORTED_IN_LORA

    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = True


@router.post("/v1/load_lora_adapter")
async def load(request: LoadLoraRequest, service: CurrentService) -> Response:
    """Loads an adapter. Requests can then give its name as their model."""
    _check_allowed(service)
    if len(service.llm.adapters) >= MAX_ADAPTERS and request.lora_name not in service.llm.adapters:
        raise ApiError(400, f"The server has {MAX_ADAPTERS} adapters. Unload one first.")
    if not request.load_inplace and request.lora_name in service.llm.adapters:
        message = f"The adapter {request.lora_name!r} is loaded already. Set load_inplace to true to replace it."
        raise ApiError(400, message, "lora_name")
    service.admit(1)
    try:
        await service.run_in_thread(lambda: service.load_adapter(request.lora_name, request.lora_path), is_slow=True)
    except CheckpointError as error:
        raise ApiError(400, str(error), "lora_path") from None
    return JsonResponse({"id": request.lora_name, "object": "model"})


@router.post("/v1/unload_lora_adapter")
async def unload(request: UnloadLoraRequest, service: CurrentService) -> Response:
    """Unloads an adapter."""
    _check_allowed(service)
    try:
        service.llm.unload_adapter(request.lora_name)
    except OptionError as error:
        raise ApiError(404, str(error), "lora_name") from None
    return JsonResponse({"id": request.lora_name, "object": "model", "deleted": True})


def _check_allowed(service: Service) -> None:
    if not service.settings.allow_adapter_updates:
        raise ApiError(
            403, "Clients may load and unload adapters only on a server started with --allow_adapter_updates."
        )

"""The routes of a training loop. Those for sleep and the prefix cache are vLLM's. Weights come only as safetensors."""

import asyncio
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field
from safetensors import SafetensorError

from autodeploy import CheckpointError
from autodeploy.errors import NotEnoughMemoryError, describe
from autodeploy.serve.body import BodyRoute
from autodeploy.serve.errors import ApiError
from autodeploy.serve.json_response import JsonResponse
from autodeploy.serve.protocol import RequestBody
from autodeploy.serve.service import CurrentService, Service

if TYPE_CHECKING:
    from torch import Tensor

_INDEX_FILE = "model.safetensors.index.json"
_BINARY_BODY = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string"}}}}}


async def _check_may_sleep(service: CurrentService) -> None:
    if not (service.settings.enable_sleep_mode or service.settings.allow_weight_updates):
        raise ApiError(403, "This route needs a server started with --enable_sleep_mode or --allow_weight_updates.")
    service.check_health()


async def _check_may_update(service: CurrentService) -> None:
    if not service.settings.allow_weight_updates:
        raise ApiError(403, "Clients may update weights only on a server started with --allow_weight_updates.")
    service.check_health()


router = APIRouter(route_class=BodyRoute)
_MAY_SLEEP = [Depends(_check_may_sleep)]
_MAY_UPDATE = [Depends(_check_may_update)]


class UpdateFromDiskRequest(RequestBody):
    """The body of POST /update_weights_from_disk."""

    model: str | None = None  # On a server with several.
    model_path: str = Field(min_length=1, max_length=4096)


@router.post("/sleep", dependencies=_MAY_SLEEP)
async def sleep(service: CurrentService, level: int = 1, mode: Literal["wait"] = "wait") -> Response:
    """Frees the KV cache once the open requests have ended, and at level 2 the weights too."""
    await asyncio.to_thread(service.llm.sleep, level)
    return Response()


@router.post("/wake_up", dependencies=_MAY_SLEEP)
async def wake_up(service: CurrentService, tags: Annotated[list[str] | None, Query()] = None) -> Response:
    """Ends a sleep, or with `tags` that of the weights or of the KV cache."""
    try:
        await asyncio.to_thread(service.llm.wake_up, tags)
    except NotEnoughMemoryError as error:
        raise ApiError(503, str(error)) from None
    return Response()


@router.get("/is_sleeping", dependencies=_MAY_SLEEP)
async def is_sleeping(service: CurrentService) -> Response:
    """Says whether any part of the model is asleep."""
    return JsonResponse({"is_sleeping": service.llm.is_sleeping()})


@router.post("/reset_prefix_cache", dependencies=_MAY_SLEEP)
async def reset_prefix_cache(service: CurrentService) -> Response:
    """Forgets all cached prefixes, once the open requests have ended."""
    return JsonResponse({"success": await asyncio.to_thread(service.llm.reset_prefix_cache)})


@router.post("/update_weights", dependencies=_MAY_UPDATE, openapi_extra=_BINARY_BODY)
async def update_weights(http_request: Request, service: CurrentService) -> Response:
    """Overwrites weights with those of the safetensors file that is the body."""
    body = await http_request.body()
    return await _update(service, await asyncio.to_thread(_parse, body))


@router.post("/update_weights_from_disk", dependencies=_MAY_UPDATE)
async def update_weights_from_disk(request: UpdateFromDiskRequest, service: CurrentService) -> Response:
    """Overwrites weights with those of a safetensors file on the server, or of a folder from `save_pretrained`."""
    return await _update(service, await asyncio.to_thread(_read, Path(request.model_path)))


async def _update(service: Service, tensors: list[tuple[str, "Tensor"]]) -> Response:
    try:
        await asyncio.to_thread(service.llm.update_weights, tensors)
    except CheckpointError as error:
        raise ApiError(400, str(error)) from None
    return JsonResponse({"success": True, "num_tensors": len(tensors)})


def _parse(body: bytes) -> list[tuple[str, "Tensor"]]:
    from safetensors.torch import load  # It imports PyTorch.

    try:
        return list(load(body).items())
    except (SafetensorError, KeyError) as error:  # The second is for a type that PyTorch lacks.
        raise ApiError(400, f"The body must be what safetensors.torch.save gives ({describe(error)}).") from None


def _read(path: Path) -> list[tuple[str, "Tensor"]]:
    """Maps the tensors, so that none is in memory twice."""
    from safetensors.torch import load_file  # It imports PyTorch.

    try:
        return [item for file in _files_of(path) for item in load_file(file).items()]
    except (SafetensorError, OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        message = f"{str(path)!r:.200} must be a safetensors file, or a folder from save_pretrained"
        raise ApiError(400, f"{message} ({describe(error)}).", "model_path") from None


def _files_of(path: Path) -> list[Path]:
    """Returns a checkpoint's files in the order of precedence that transformers has."""
    files = [path]
    if path.is_dir():
        files = [path / "model.safetensors"]
        if not files[0].exists() and (path / _INDEX_FILE).is_file():
            names = json.loads((path / _INDEX_FILE).read_bytes())["weight_map"].values()
            files = [path / name for name in dict.fromkeys(names)]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"there is no file {file.name!r}")
    return files

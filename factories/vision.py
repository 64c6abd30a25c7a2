"""The image side of a model, through the interfaces that transformers' vision-language models share."""

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from autodeploy.backends.tf32 import ieee_convolutions
from autodeploy.errors import DeploymentError

Encode = Callable[[dict[str, Tensor]], Tensor]  # The tower's inputs -> [placeholder, hidden]


class Vision:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.token_id: int | None = getattr(module.config, "image_token_id", None)
        self._get_features = _method(module, "get_image_features")
        self._get_positions = _method(module, "get_rope_index")

    def check(self) -> None:
        if self.token_id is None or self._get_features is None or self.module.get_decoder() is self.module:
            raise DeploymentError("its images do not come as embeddings in place of placeholder tokens")

    @property
    def num_weights(self) -> int:
        parts = _encoder_parts(self.module).values()
        return sum(weight.numel() for part in parts for weight in part.parameters(recurse=False))

    def load_encoder(self, read: Callable[[str], Tensor], device: torch.device, dtype: torch.dtype) -> Encode:
        """In a copy of the hollow module, of which all but the text model gets its weights."""
        module = copy.deepcopy(self.module)
        stored = set(module.state_dict())
        for prefix, part in _encoder_parts(module).items():
            for key, like in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                name = f"{prefix}.{key}".lstrip(".")
                is_weight = isinstance(like, nn.Parameter)
                kind = dtype if is_weight and like.is_floating_point() else like.dtype
                value = (read(name) if name in stored else like).to(device, kind, copy=True)
                setattr(part, key, nn.Parameter(value, requires_grad=False) if is_weight else value)
        use_sdpa_in_encoder(module)
        for part in _encoder_parts(module).values():
            for block in part if isinstance(part, nn.ModuleList) else ():
                block.register_forward_pre_hook(_with_contiguous_input)
        get_features = _method(module, "get_image_features")
        exactly: Any = ieee_convolutions if dtype == torch.float32 else nullcontext()

        def encode(inputs: dict[str, Tensor]) -> Tensor:
            moved = {name: x.to(device, dtype if x.is_floating_point() else x.dtype) for name, x in inputs.items()}
            with _GeluBySigmoid() if device.type == "cpu" else exactly:
                features = get_features(**moved, return_dict=True).pooler_output
            return torch.cat([x.flatten(0, -2) for x in ([features] if isinstance(features, Tensor) else features)])

        return encode

    def encoder_inputs(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        return _accepted(self._get_features, data)

    def positions(self, token_ids: list[int], data: dict[str, Tensor]) -> tuple[Tensor | None, int]:
        """[token, axis] if the model does not just count its tokens, and what it adds to the count after them."""
        if self._get_positions is None:
            return None, 0
        positions, offset = self._get_positions(torch.tensor([token_ids]), **_accepted(self._get_positions, data))
        if token_ids[-1] != self.token_id:  # Text goes on from text. Older releases give an offset that does not.
            offset = positions[-1, 0, -1] + 1 - len(token_ids)
        return positions[:, 0].T, int(offset)

    @property
    def position_axes(self) -> int:
        try:
            positions, _ = self.positions([0, 0], {"mm_token_type_ids": torch.zeros(1, 2, dtype=torch.long)})
        except Exception:  # Then it fails on the image that verifies the graph too, which says why.
            return 1
        return 1 if positions is None else positions.shape[1]


def _with_contiguous_input(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Patch embeddings come transposed. Each residual sum would keep those strides, and each norm make a copy."""
    return (args[0].contiguous(), *args[1:]) if args and isinstance(args[0], Tensor) else args


class _GeluBySigmoid(TorchFunctionMode):
    """(1 + tanh(u)) / 2 = sigmoid(2u), which is as exact, and on a CPU takes under half the time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.gelu or kwargs != {"approximate": "tanh"}:
            return function(*args, **kwargs or {})
        x = args[0]
        scale = math.sqrt(8 / math.pi)
        return torch.addcmul(torch.tensor(scale), x, x, value=scale * 0.044715).mul_(x).sigmoid_().mul_(x)


def use_sdpa_in_encoder(module: Any) -> None:
    """As transformers does by default. Eager attention takes the square of the patches in memory."""
    parts = set(_encoder_parts(module).values())
    for part in parts:
        has_own_config = getattr(part, "config", module.config) is not module.config
        if has_own_config and getattr(part, "_supports_sdpa", False) and parts.issuperset(part.modules()):
            part.config._attn_implementation = "sdpa"


def _encoder_parts(module: Any) -> dict[str, Any]:
    text = {x for part in (module.get_decoder(), module.get_output_embeddings()) if part for x in part.modules()}
    return {name: part for name, part in module.named_modules() if part not in text}


def _method(module: Any, name: str) -> Any:
    """The inner model's comes first, because it names its arguments where the outer one may just pass them on."""
    return getattr(module.base_model, name, None) or getattr(module, name, None)


def _accepted(function: Any, data: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: data[name] for name in inspect.signature(function).parameters if name in data}

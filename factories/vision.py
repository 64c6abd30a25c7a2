"""A model's vision encoder and image positions, through the interfaces that transformers' models share."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from autodeploy.backends.tf32 import ieee_convolutions
from autodeploy.errors import DeploymentError
from autodeploy.utils.time_slices import pause_point

if TYPE_CHECKING:
    from autodeploy.factories.encoder_attention import Attend

Encode = Callable[[dict[str, Tensor]], Tensor]  # The vision encoder's inputs -> [placeholder, hidden]
DEEPSTACK_INPUT = "deepstack_visual_embeds"  # The argument in which a text model takes features for its layers.


class Vision:
    """The image side of a vision-language model of transformers.

    Attributes:
        module: The whole model. Its weights may be on the meta device.
        token_id: The placeholder token whose embeddings an image replaces.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.token_id: int | None = getattr(module.config, "image_token_id", None)
        self._get_features = _method(module, "get_image_features")
        self._get_positions = _method(module, "get_rope_index")

    def check(self) -> None:
        """Raises `DeploymentError` unless images enter the text model as embeddings of placeholder tokens."""
        if self.token_id is None or self._get_features is None or self.module.get_decoder() is self.module:
            raise DeploymentError("its images do not come as embeddings in place of placeholder tokens")

    @property
    def deepstack_layers(self) -> list[nn.Module]:
        """The layers of the text model to whose outputs further features of an image are added, as in Qwen3-VL."""
        decoder = self.module.get_decoder()
        if DEEPSTACK_INPUT not in inspect.signature(decoder.forward).parameters:
            return []
        sources = getattr(getattr(self.module.config, "vision_config", None), "deepstack_visual_indexes", ())
        return list(decoder.layers[: len(sources)])

    @cached_property
    def encoder_parts(self) -> dict[str, nn.Module]:
        """The submodules outside the text model and the output head, by name."""
        return _encoder_parts(self.module)

    @property
    def num_weights(self) -> int:
        """The number of parameters outside the text model."""
        parts = self.encoder_parts.values()
        return sum(weight.numel() for part in parts for weight in part.parameters(recurse=False))

    def load_tower(
        self,
        read: Callable[[str], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        layers: Mapping[str, Callable[[Tensor], Tensor]] | None = None,
        attend: "Attend | None" = None,
    ) -> Encode:
        """Loads the vision encoder, in a copy of the module where everything but the text model gets its weights.

        Args:
            read: Reads an entry of the module's state dict.
            device: Where the encoder runs.
            dtype: The type of its floating-point weights and inputs.
            layers: Functions that take the place of the submodules of these names, whose weights are then not read.
            attend: Takes the place of PyTorch's attention wherever it can.

        Returns:
            A function from the encoder's inputs to their `features`. It may pause before any submodule.
        """
        tower = Vision(copy.deepcopy(self.module))
        parts = tower.encoder_parts
        layers = layers or {}
        replaced = {part for name in layers for part in parts[name].modules()}
        _load_encoder_weights(tower.module, read, device, dtype, replaced)
        for name, layer in layers.items():
            parts[name].forward = layer
        if attend:
            _use_attention(tower.module, attend)
        else:
            use_sdpa_in_encoder(tower.module)
        for part in parts.values():
            part.register_forward_pre_hook(lambda *_: pause_point())
            if isinstance(part, nn.ModuleList):
                for block in part:
                    block.register_forward_pre_hook(_with_contiguous_input)
        numerics = ieee_convolutions if device.type != "cpu" and dtype == torch.float32 else nullcontext()

        def encode(inputs: dict[str, Tensor]) -> Tensor:
            with numerics:
                return tower.features({name: _move(tensor, device, dtype) for name, tensor in inputs.items()})

        return encode

    def features(self, inputs: dict[str, Tensor]) -> Tensor:
        """Runs the module's encoder.

        Returns:
            A row for each placeholder: its embedding, and then what each of the `deepstack_layers` adds.
        """
        output = self._get_features(**inputs, return_dict=True)
        parts = [output.pooler_output]
        num_layers = len(self.deepstack_layers)
        if num_layers:
            parts += output.deepstack_features[:num_layers]
        return torch.cat([_as_rows(part) for part in parts], dim=1)

    def tower_inputs(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        """Selects the vision encoder's inputs from the processor's outputs."""
        return _accepted(self._get_features, data)

    def positions(self, token_ids: list[int], data: dict[str, Tensor]) -> tuple[Tensor | None, int]:
        """Returns the positions of a prompt with images, for models with multimodal RoPE.

        Args:
            token_ids: The prompt, with its placeholder tokens.
            data: The processor's outputs.

        Returns:
            The positions as [token, axis], or None if the model just counts its tokens. Then the offset that the model
            adds to the count of each token after the prompt.
        """
        if self._get_positions is None:
            return None, 0
        input_ids = torch.tensor([token_ids])
        data = data | {"attention_mask": torch.ones_like(input_ids)}
        positions, offset = self._get_positions(input_ids, **_accepted(self._get_positions, data))
        if token_ids[-1] != self.token_id:
            # Text continues from the position of the last text token. Older releases give an offset that does not.
            offset = positions[-1, 0, -1] + 1 - len(token_ids)
        return positions[:, 0].T, int(offset)

    @property
    def position_axes(self) -> int:
        """The number of axes that a position has."""
        try:
            positions, _ = self.positions([0, 0], {"mm_token_type_ids": torch.zeros(1, 2, dtype=torch.long)})
        except Exception:  # Then it fails on the image that verifies the graph too, which says why.
            return 1
        return 1 if positions is None else positions.shape[1]


def _load_encoder_weights(
    module: Any,
    read: Callable[[str], Tensor],
    device: torch.device,
    dtype: torch.dtype,
    replaced: Collection[nn.Module],
) -> None:
    """Gives everything but the text model its weights in `dtype`, and its buffers in their own type.

    The weights of the `replaced` submodules take no memory. Other code may ask for their type or device, and gets NaN
    if it uses their values.
    """
    stored_names = set(module.state_dict())
    for prefix, part in _encoder_parts(module).items():
        tensors = dict(part.named_parameters(recurse=False)) | dict(part.named_buffers(recurse=False))
        for key, like in tensors.items():
            name = f"{prefix}.{key}".lstrip(".")
            if part in replaced and isinstance(like, nn.Parameter):
                not_loaded = torch.full((), torch.nan, dtype=dtype, device=device).expand(like.shape)
                setattr(part, key, nn.Parameter(not_loaded, requires_grad=False))
                continue
            value = read(name) if name in stored_names else like
            if isinstance(like, nn.Parameter):
                weight_dtype = dtype if like.is_floating_point() else like.dtype
                setattr(part, key, nn.Parameter(value.to(device, weight_dtype, copy=True), requires_grad=False))
            else:
                setattr(part, key, value.to(device, like.dtype, copy=True))


def _as_rows(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Joins the features of all images into one matrix."""
    if isinstance(features, Tensor):
        features = [features]
    return torch.cat([image.flatten(0, -2) for image in features])


def _move(tensor: Tensor, device: torch.device, float_dtype: torch.dtype) -> Tensor:
    if tensor.is_floating_point():
        return tensor.to(device, float_dtype)
    return tensor.to(device)


def _with_contiguous_input(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook that makes a block's input contiguous.

    Patch embeddings come transposed. Each residual sum would keep those strides, and each norm would make a copy.
    """
    if args and isinstance(args[0], Tensor):
        return (args[0].contiguous(), *args[1:])
    return args


def use_sdpa_in_encoder(module: Any) -> None:
    """Switches the vision encoder to SDPA, as transformers does by default.

    The memory of eager attention grows with the square of the number of patches.
    """
    for config in _configs_with_sdpa(module):
        config._attn_implementation = "sdpa"


def _use_attention(module: Any, attend: "Attend") -> None:
    """Makes the vision encoder call `attend` where transformers would call SDPA."""
    from autodeploy.factories import encoder_attention  # It imports the models of transformers, which takes seconds.

    for config in _configs_with_sdpa(module):
        config._attn_implementation = encoder_attention.IMPLEMENTATION
    for part in _encoder_parts(module).values():
        setattr(part, encoder_attention.ATTRIBUTE, attend)


def _configs_with_sdpa(module: Any) -> list[Any]:
    """Returns the configs of the vision encoder's own models that support SDPA."""
    configs = []
    parts = set(_encoder_parts(module).values())
    for part in parts:
        has_own_config = getattr(part, "config", module.config) is not module.config
        if has_own_config and getattr(part, "_supports_sdpa", False) and parts.issuperset(part.modules()):
            configs.append(part.config)
    return configs


def _encoder_parts(module: Any) -> dict[str, Any]:
    """Returns the submodules that belong to neither the text model nor the output head, by name."""
    text = set()
    for part in (module.get_decoder(), module.get_output_embeddings()):
        if part:
            text.update(part.modules())
    return {name: part for name, part in module.named_modules() if part not in text}


def _method(module: Any, name: str) -> Any:
    """Returns the model's method of this name, or None.

    The inner model's comes first, because it names its arguments where the outer one may just pass them on.
    """
    return getattr(module.base_model, name, None) or getattr(module, name, None)


def _accepted(function: Any, data: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the entries of `data` that `function` has parameters for."""
    return {name: data[name] for name in inspect.signature(function).parameters if name in data}

"""Puts a vision encoder on the kernels: captures its layers, loads them, and verifies the result against the module.

The code between the layers stays in PyTorch. It branches on the size and the padding of each image, so no trace of
the whole encoder would hold for another image.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autodeploy.backends.encoder_kernels import ROW_OPS, EncoderKernels, layer_nodes
from autodeploy.errors import DeploymentError
from autodeploy.factories.vision import Encode, Vision
from autodeploy.graph import pipeline
from autodeploy.graph.lazy_weights import with_streamed_weights
from autodeploy.loader.planning import export_lock
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan

logger = logging.getLogger(__name__)

_FLOAT32_TOLERANCE = 1e-3  # Of the error of any placeholder's features, as a share of the usual size of those.
_TOLERATED_ROUNDINGS = 16  # The same in a narrower type, in units of its epsilon.

Read = Callable[[str], Tensor]


@dataclass
class EncoderReference:
    """What the module's own code does with the example image."""

    inputs: dict[str, Tensor]
    features: Tensor
    # The width of the input of each submodule that has only ever mapped rows to rows, by its name.
    layer_widths: dict[str, int]


@dataclass
class KernelEncoder:
    """A vision encoder on the kernels."""

    encode: Encode
    weight_bytes: int
    counts: dict[str, int] = field(default_factory=dict)  # Of what the kernels have run for the example image.


def run_reference(vision: Vision, inputs: dict[str, Tensor], read: Read) -> EncoderReference:
    """Runs the unmodified encoder in float32, with one weight in memory at a time, and watches its submodules."""
    widths: dict[str, set[int | None]] = {}

    def record(name: str, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        is_unary = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and isinstance(output, Tensor)
        maps_rows = is_unary and args[0].is_floating_point() and args[0].shape[:-1] == output.shape[:-1]
        widths.setdefault(name, set()).add(args[0].shape[-1] if maps_rows else None)

    with ExitStack() as hooks, with_streamed_weights(vision.module, read):
        for name, part in vision.encoder_parts.items():
            hooks.enter_context(part.register_forward_hook(partial(record, name), with_kwargs=True))
        features = vision.features(inputs)
    layer_widths = {name: width for name, (width, *others) in widths.items() if width and not others}
    return EncoderReference(inputs, features, layer_widths)


def load_on_kernels(
    vision: Vision,
    reference: EncoderReference,
    read: Read,
    kernels: EncoderKernels,
    device: torch.device,
    dtype: torch.dtype,
    with_attention: bool,
) -> KernelEncoder:
    """Returns the verified encoder.

    Args:
        vision: The model's image side.
        reference: What `run_reference` has given.
        read: Reads an entry of the module's state dict.
        kernels: The backend.
        device: Where the encoder runs.
        dtype: The type of the activations between the layers.
        with_attention: Whether attention runs on the kernels too.

    Raises:
        DeploymentError: No layer can be captured, or the features are not the module's.
    """
    from autodeploy.graph.export.layers import WEIGHT_PREFIX  # It imports the tracer, which takes a second.

    plans = _capture_layers(vision, reference.layer_widths)
    if not plans:
        raise DeploymentError("none of its layers can be captured")
    counts = {"linear layers": 0, "attentions": 0}
    layers = {}
    for name, plan in plans.items():
        constants = Constants(plan.tensors, lambda key, name=name: read(f"{name}.{key.removeprefix(WEIGHT_PREFIX)}"))
        layers[name] = kernels.load_layer(plan, constants)
        counts["linear layers"] += sum(isinstance(part, nn.Linear) for part in vision.encoder_parts[name].modules())

    def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        counts["attentions"] += 1
        return kernels.attend(query, key, value, scale)

    encode = vision.load_tower(read, device, dtype, layers=layers, attend=attend if with_attention else None)
    check_features(encode(reference.inputs), reference.features, kernels.precision)
    num_replaced = sum(weight.numel() for name in plans for weight in vision.encoder_parts[name].parameters())
    weight_bytes = kernels.weight_bytes + (vision.num_weights - num_replaced) * dtype.itemsize
    return KernelEncoder(encode, weight_bytes, dict(counts))


def check_features(found: Tensor, expected: Tensor, precision: torch.dtype) -> None:
    """Raises `DeploymentError` unless only rounding to `precision` sets each row apart from the module's own."""
    errors = (found.to("cpu", torch.float32) - expected).norm(dim=1)
    error = float(errors.max() / expected.norm(dim=1).mean())
    allowed = max(_FLOAT32_TOLERANCE, _TOLERATED_ROUNDINGS * torch.finfo(precision).eps)
    logger.debug("The vision encoder's features differ from the module's by %.2g of their size.", error)
    if not error <= allowed:
        raise DeploymentError(
            f"its features differ from the module's own by {error:.3g} of their size, and {allowed:.3g} is allowed"
        )


def _capture_layers(vision: Vision, layer_widths: dict[str, int]) -> dict[str, Plan]:
    """Returns the plan of each outermost submodule that has a matmul, and that the kernels can run as a whole."""
    plans: dict[str, Plan] = {}
    by_structure: dict[str, Plan | None] = {}  # The blocks of an encoder are alike, and one trace serves them all.
    for name, part in vision.encoder_parts.items():  # A module comes before its submodules.
        if name not in layer_widths or name.startswith(tuple(f"{outer}." for outer in plans)):
            continue
        inside = list(part.modules())
        if not any(isinstance(x, nn.Linear) for x in inside) or any(isinstance(x, nn.ModuleList) for x in inside):
            continue
        structure = _structure_of(part, layer_widths[name])
        if structure not in by_structure:
            by_structure[structure] = _try_capture(name, part, layer_widths[name])
        plan = by_structure[structure]
        if plan:
            plans[name] = plan
    return plans


def _structure_of(layer: nn.Module, width: int) -> str:
    """Returns a text that is the same for layers that differ only in the values of their weights."""
    stored = layer.state_dict()
    facts: list[Any] = [width, {name: tensor.shape for name, tensor in stored.items()}]
    facts += [id(buffer) for name, buffer in layer.named_buffers() if name not in stored]  # A trace holds their values.
    for part in layer.modules():
        settings = {name: value for name, value in vars(part).items() if isinstance(value, int | float | str | tuple)}
        facts += [type(part), settings]
    return repr(facts)


def _try_capture(name: str, layer: nn.Module, width: int) -> Plan | None:
    """Returns a layer's plan after all passes, or None if the kernels cannot run all of it."""
    from autodeploy.graph.export.layers import capture_layer

    try:
        with export_lock:
            plan = capture_layer(layer, width)
        pipeline.canonicalize(plan, skip=())
        (plan,) = pipeline.specialize(plan, skip=["select_logit_rows"], ranks=1).plans
    except DeploymentError as error:
        logger.debug("The vision encoder's %s is not captured as a whole: %s.", name, error)
        return None
    _, nodes = layer_nodes(plan)
    if plan.max_positions or any(node.op not in ROW_OPS or node.dtype != torch.float32 for node in nodes):
        logger.debug("The vision encoder's %s has ops with no kernel, or holds for some sizes only.", name)
        return None
    return plan

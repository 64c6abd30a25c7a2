"""Captures a layer that treats each row by itself, such as the MLP of a vision encoder, as a plan of its own."""

from torch import Tensor, nn

from autodeploy.graph.export.capture import capture
from autodeploy.plan import Plan

WEIGHT_PREFIX = "layer."  # A weight's name in the plan is this, and then its name in the layer.


def capture_layer(layer: nn.Module, width: int) -> Plan:
    """Captures a module that takes [..., width]. In the plan, a lookup of token ids stands for that input.

    Raises:
        DeploymentError: The layer's code cannot be traced.
    """
    model = nn.ModuleDict({"source": nn.Embedding(1, width, device="meta"), "layer": layer})
    return capture(model, _forward)


def _forward(model: nn.Module, input_ids: Tensor, position_ids: Tensor) -> Tensor:
    return model.get_submodule("layer")(model.get_submodule("source")(input_ids))

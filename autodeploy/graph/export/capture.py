"""Traces a model over one sequence with torch.export, and imports the trace as a plan."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from warnings import catch_warnings

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from autodeploy.errors import DeploymentError, describe
from autodeploy.graph.export.fx_importer import FxImporter, writes_through_views
from autodeploy.graph.export.indexer_patches import with_indexer_markers
from autodeploy.graph.export.markers import with_markers
from autodeploy.graph.export.recurrent_patches import with_recurrence_markers
from autodeploy.graph.export.rope_patch import with_rope_markers
from autodeploy.graph.lazy_weights import with_placeholders
from autodeploy.graph.probe import Forward, position_ids
from autodeploy.plan import Plan

_EXAMPLE_TOKENS = 7  # With one token, the trace would hold for one token only.


class _Traced(nn.Module):
    """The module that torch.export sees: a model, called through its factory's `forward`."""

    def __init__(self, model: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.model = model
        self.call = forward

    def forward(self, input_ids: Tensor, position_ids: Tensor, token_types: Tensor | None = None) -> Tensor:
        if token_types is None:
            return self.call(self.model, input_ids, position_ids)
        return self.call(self.model, input_ids, position_ids, token_types)


def capture(
    model: nn.Module,
    forward: Forward,
    embedding: nn.Module | None = None,
    position_axes: int = 1,
    keeps_short_rope: bool = False,
    takes_token_types: bool = False,
) -> Plan:
    """Captures a model as a plan of ATen ops and markers, in float32. It reads no weight.

    Args:
        model: The module. It need not hold weights, and is unchanged afterwards.
        forward: Calls the module on token ids and positions, and returns its logits.
        embedding: The module's token embedding, if a step may replace its output, as with images.
        position_axes: The number of axes of a position.
        keeps_short_rope: Holds LongRoPE and dynamic RoPE to their original length.
        takes_token_types: Whether `forward` is also given the type of each token.

    Raises:
        DeploymentError: The model's code cannot be traced.
    """
    input_ids = torch.zeros(1, _EXAMPLE_TOKENS, dtype=torch.long)
    example: tuple[Tensor, ...] = (input_ids, position_ids(1, _EXAMPLE_TOKENS, position_axes))
    if takes_token_types:
        example += (torch.zeros_like(input_ids),)
    dynamic = [{tensor.ndim - 1: Dim.DYNAMIC} for tensor in example]
    with (
        with_placeholders(model) as weight_names,
        with_markers(model, embedding),
        with_recurrence_markers(model),
        with_indexer_markers(model),
        with_rope_markers(model, keeps_short=keeps_short_rope or position_axes > 1) as rope_limits,
        torch.no_grad(),
        _tracing_quietly(),
    ):
        program = torch.export.export(_Traced(model, forward), example, dynamic_shapes=dynamic, strict=False)
        if writes_through_views(program):
            program = program.run_decompositions({})
        return FxImporter(program, weight_names).import_plan(rope_limits)


@contextmanager
def _tracing_quietly() -> Iterator[None]:
    """Turns a failure into one line. The tracer's warnings and graph dumps are nothing that a user can act on."""
    printed = io.StringIO()
    try:
        with catch_warnings(action="ignore"), redirect_stderr(printed):
            yield
    except DeploymentError:
        raise
    except GuardOnDataDependentSymNode as error:
        raise DeploymentError("its code branches on the values in a tensor, so it cannot be traced") from error
    except Exception as error:
        if "Constraints violated" in str(error):
            raise DeploymentError(
                "its code loops over the tokens, so a trace would hold for one length only"
            ) from error
        raise DeploymentError(f"torch.export cannot trace it ({describe(error)})") from error
    print(printed.getvalue(), end="", file=sys.stderr)  # Other threads may have written there.

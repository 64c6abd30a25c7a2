"""Finds attention whose keys are those of the tokens, followed by the compressed entries of their groups."""

import torch
from torch import Tensor

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import in_place_of, to_rows
from autodeploy.graph.passes.mask_analysis import evaluate_pairs, read_mask
from autodeploy.graph.rewrite import Context, rule
from autodeploy.ops.constants import Constants
from autodeploy.plan import TOKENS, Node, Plan, in_order

_TEST_TOKENS = 9
_UNKNOWN = "its attention reads compressed keys in a way that paged attention lacks"


@rule
def match_compressed_attention(node: Node, context: Context) -> Node | None:
    """Replaces the marker of such an attention with "compressed_attention"."""
    if node.op != "autodeploy.attention.default" or node["key"].shape[2] != 2 * TOKENS:
        return None
    sinks = node["sinks"]
    if node["softcap"] or node["bias"] or node["key"].shape[1] != 1 or (sinks and not sinks.is_constant):
        raise DeploymentError(_UNKNOWN)
    token_mask, entry_mask = _halves(node["mask"], dim=3)
    mask = read_mask(token_mask, None, node["query"].shape[1], context.plan)
    if not mask.window or mask.chunked or mask.slopes:
        raise DeploymentError(_UNKNOWN)
    group, selected = _read_entry_mask(entry_mask, context.plan)
    operands = {name: to_rows(_as_two_heads(node[name])) for name in ("key", "value")}
    options = {"scale": node["scale"], "recent": mask.window, "group": group, "sinks": sinks, "selected": selected}
    return in_place_of(node, "compressed_attention", query=to_rows(node["query"]), **operands, kv_heads=2, **options)


def _halves(node: Node, dim: int) -> list[Node]:
    """Returns the part of the tokens and the part of the entries."""
    if (
        node.op != "aten.cat.default"
        or node["dim"] % 4 != dim
        or [x.shape[dim] for x in node["tensors"]] != [TOKENS] * 2
    ):
        raise DeploymentError(_UNKNOWN)
    return list(node["tensors"])


def _as_two_heads(node: Node) -> Node:
    return Node("aten.cat.default", (1, 2, TOKENS, node.shape[3]), tensors=_halves(node, dim=2), dim=1)


def _read_entry_mask(root: Node, plan: Plan) -> tuple[int, Node | None]:
    """Returns the size of a group, and the indexer that selects among the groups if a token does not see all.

    The mask comes either from the marker of a selection, or from the number of complete groups. Verification checks
    that number, since its first sequence goes beyond a group.
    """

    def is_source(node: Node) -> bool:
        return node.op in ("autodeploy.selection_mask.default", "aten.floor_divide.default")

    nodes = in_order(root, lambda node: is_source(node) or node.is_constant)
    sources = [node for node in nodes if is_source(node)]
    if len(sources) != 1:
        raise DeploymentError(_UNKNOWN)
    (source,) = sources
    positions = torch.arange(_TEST_TOKENS)
    num_complete = positions.view(1, -1, 1) // 2
    visible = positions < num_complete
    given: dict[Node, Tensor] = {node: Constants(plan.tensors)(node) for node in nodes if node.is_constant}
    given |= {
        node: positions.unsqueeze(1).expand(-1, node.width) for node in nodes if node.op in ("positions", "indices")
    }
    if source.op == "aten.floor_divide.default":
        given[source] = num_complete
        group = source["other"]
        selected = None
    else:
        given[source] = visible.float()
        selected = source["indices"]["x"]
        group = selected and selected["group"]
    bias = evaluate_pairs([node for node in nodes if node not in given], given, _TEST_TOKENS)
    if not isinstance(group, int) or not torch.where(visible, bias == 0, bias < -1e30).all():
        raise DeploymentError(_UNKNOWN)
    return group, selected

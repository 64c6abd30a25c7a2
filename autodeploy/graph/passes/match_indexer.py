"""Finds the indexer of sparse attention: the code that scores every pair of tokens, up to the marker that selects."""

import itertools

import torch

from autodeploy.errors import DeploymentError
from autodeploy.graph.nodes import in_place_of, is_activations, to_rows
from autodeploy.graph.passes.mask_analysis import evaluate_pairs, pairwise_nodes
from autodeploy.graph.rewrite import Context, rule
from autodeploy.ops import layout
from autodeploy.ops.indexer import index_scores
from autodeploy.plan import TOKENS, Node

_TEST_TOKENS = 11


@rule
def match_indexers(node: Node, context: Context) -> Node | None:
    """Replaces the marker and its scores with "indexer", if those are a positive multiple of `index_scores`."""
    if node.op != "autodeploy.select_keys.default":
        return None
    nodes, inputs = pairwise_nodes(node["scores"])
    if node["scores"].shape == (1, TOKENS, TOKENS) and len(inputs) in (2, 3) and all(map(is_activations, inputs)):
        generator = torch.Generator().manual_seed(0)
        values = {x: torch.randn(_TEST_TOKENS, x.width, generator=generator) for x in inputs}
        given = {x: layout.from_rows(value, x.shape, x.dtype) for x, value in values.items()}
        expected = evaluate_pairs(nodes, given, _TEST_TOKENS)[0]
        for query, key, *rest in itertools.permutations(inputs):
            weights = rest[0] if rest else None
            if query.width % key.width or (weights and weights.width * key.width != query.width):
                continue
            queries = values[query].unflatten(1, (-1, key.width))
            found = index_scores(queries, values[key], values[weights] if weights else None)
            if torch.allclose(found / found.norm(), expected / expected.norm(), rtol=0, atol=1e-5):
                operands = {"query": to_rows(query), "key": to_rows(key), "weights": weights and to_rows(weights)}
                return in_place_of(node, "indexer", **operands, count=node["count"], group=node["group"])
    raise DeploymentError("its indexer scores keys in a way that paged attention lacks")

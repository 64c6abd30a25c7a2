"""A module computes the same with streamed weights as with its own."""

import pytest
import torch
from torch import nn

from autodeploy.graph import lazy_weights
from autodeploy.quantization.quantize import quantized
from autodeploy.quantization.quantized_weight import as_weight
from autodeploy.quantization.weight_kernels import WeightKernels


@pytest.mark.parametrize("kind", [None, "int4", "int4_nl"])
@pytest.mark.parametrize("widened_at_once", [1, 7 * 40, 2**21])
def test_matmuls_and_lookups_take_a_few_rows_at_a_time(monkeypatch, kind, widened_at_once):
    monkeypatch.setattr(lazy_weights, "_WIDENED_AT_ONCE", widened_at_once)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(30, 40), nn.Linear(40, 33), nn.Linear(33, 9, bias=False))
    weights = {name: weight.bfloat16() for name, weight in module.state_dict().items()}
    if kind:
        weights |= {name: quantized(weight, kind) for name, weight in weights.items() if weight.ndim == 2}
    module.load_state_dict({name: as_weight(weight) for name, weight in weights.items()})
    ids = torch.randint(30, (2, 5))
    inputs = {}
    with lazy_weights.with_streamed_weights(module, weights.__getitem__, before_matmul=inputs.__setitem__):
        found = module(ids)
    torch.testing.assert_close(found, module(ids))
    torch.testing.assert_close(inputs, {"1.weight": module[0](ids), "2.weight": module[:2](ids)})


def test_only_large_matrices_in_floats_go_to_the_kernel_which_may_decline(monkeypatch):
    monkeypatch.setattr(lazy_weights, "_WIDENED_AT_ONCE", 100)
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 9), nn.Linear(9, 4))
    heights = []

    def multiply(x, matrix):
        heights.append(len(matrix))
        return x @ matrix.T if len(matrix) == 30 else None

    x = torch.randn(2, 5, 20)
    read = module.state_dict().__getitem__
    with lazy_weights.with_streamed_weights(module, read, kernels=WeightKernels(multiply=multiply)):
        found = module(x)
    torch.testing.assert_close(found, module(x))
    assert heights == [30, 9]

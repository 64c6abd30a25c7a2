"""A model that is not from transformers. Importing this registers its factory as "Toy"."""

import torch
from torch import nn
from torch.nn import functional

from autodeploy import ExportInfo, ModelFactory, ModelFactoryRegistry


class Toy(nn.Module):
    """One attention layer. `twist` is a function that it applies to the hidden states."""

    def __init__(self, twist):
        super().__init__()
        torch.manual_seed(0)
        self.twist = twist
        self.embed = nn.Embedding(50, 16)
        self.qkv = nn.Linear(16, 48)
        self.head = nn.Linear(16, 50)

    def forward(self, input_ids, position_ids):
        x = self.twist(self.embed(input_ids), position_ids)
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        return (self.head(self.twist(x, position_ids)),)


@ModelFactoryRegistry.register("Toy")
class ToyFactory(ModelFactory):
    """Builds a `Toy`. The name of the model is a key of `TWISTS`."""

    def _build_model(self, device):
        return Toy(TWISTS[self.model])

    def _load_checkpoint(self, model, device):
        model.head.bias.data.neg_()

    def get_export_infos(self, model):
        return [ExportInfo(position_axes=3 if self.model == "three axes" else 1, max_positions=200)]


def _in_place(x, positions):
    x = x * 2
    x[..., :4] += 1
    return x


TWISTS = {
    "no kernel": lambda x, _: functional.mish(x).flip(-1),
    "clamped activation": lambda x, _: functional.silu(3 * x).clamp(max=2),
    "in place": _in_place,
    "counts its tokens": lambda x, _: x * (1 + torch.arange(x.shape[1]) // 50)[:, None],
    "three axes": lambda x, positions: x + (positions[0] + 2 * positions[2]).sin()[..., None],
    "running sum": lambda x, _: x + 1e-6 * x.cumsum(1),
    "mean": lambda x, _: x + 1e-6 * x.mean(1, keepdim=True),
    "shift": lambda x, _: x + 1e-6 * x.roll(1, 1),
    "length": lambda x, _: x + 1e-9 * x.shape[1],
    "branch": lambda x, _: x if x.sum() > 0 else -x,
}

"""Serves a model that is not from transformers: a small byte-level transformer, trained here on a few sentences."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from autodeploy import LLM, ExportInfo, ModelFactory, ModelFactoryRegistry, SamplingParams

SENTENCES = ["The sea is salty.\n", "A moon is a rock.\n", "My model is mine.\n"]
WIDTH = 32
HEADS = 2
POSITIONS = 64


class ByteModel(nn.Module):
    """A one-layer transformer whose tokens are bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(POSITIONS, WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, input_ids: Tensor, position_ids: Tensor) -> Tensor:
        """Returns the logits. There is no KV cache and no batching here: the engine adds both."""
        x = self.tokens(input_ids) + self.positions(position_ids)
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return self.head(x + self.mlp(x))


@ModelFactoryRegistry.register("ByteModel")
class ByteModelFactory(ModelFactory):
    """Tells the engine how to build the model and load its weights."""

    def _build_model(self, device: str) -> nn.Module:
        return ByteModel().to(device)

    def _load_checkpoint(self, model: nn.Module, device: str) -> None:
        model.load_state_dict(torch.load(self.model, map_location=device))

    def get_export_infos(self, model: nn.Module) -> list[ExportInfo]:
        return [ExportInfo(max_positions=POSITIONS)]

    def get_eos_token_ids(self) -> list[int]:
        return [ord("\n")]


def train(path: Path) -> None:
    """Trains the model on `SENTENCES`, and saves its weights."""
    torch.manual_seed(0)
    model = ByteModel()
    ids = torch.tensor([list(sentence.encode()) for sentence in SENTENCES])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(80):
        logits = model(ids[:, :-1], torch.arange(ids.shape[1] - 1))
        optimizer.zero_grad()
        functional.cross_entropy(logits.transpose(1, 2), ids[:, 1:]).backward()
        optimizer.step()
    torch.save(model.state_dict(), path)


with tempfile.TemporaryDirectory() as folder:
    checkpoint = Path(folder, "weights.pt")
    train(checkpoint)
    with LLM(checkpoint, model_factory="ByteModel") as llm:
        print(llm.report, end="\n\n")
        prompts = [list(sentence[:3].encode()) for sentence in SENTENCES]  # With no tokenizer, prompts are token ids.
        for result in llm.generate(prompts, SamplingParams(max_tokens=32), use_tqdm=False):
            print(bytes(result.prompt_token_ids + result.outputs[0].token_ids).decode().strip())

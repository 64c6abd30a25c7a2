"""What a GPU's FP8 matmuls cost in quality, emulated on the CPU in float32. See docs/reference/performance.md.

The decoder's linear layers get a scale for each output, and then their inputs one for each token. The second half of
each of the text's first pieces of 512 tokens is scored, as in perplexity.py.
"""

import argparse
import copy
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 512


def rounded(x: Tensor) -> Tensor:
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / torch.finfo(torch.float8_e4m3fn).max
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def in_fp8(floats: nn.Module, rounds_inputs: bool) -> nn.Module:
    model = copy.deepcopy(floats)
    for layer in model.get_submodule("model").modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(rounded(layer.weight))
            if rounds_inputs:
                layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pieces", type=int, default=24)
    args = parser.parse_args()
    tokens = AutoTokenizer.from_pretrained(args.model).encode(args.text.read_text(encoding="utf-8"), verbose=False)
    floats = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    models = {"floats": floats, "FP8 weights": in_fp8(floats, False), "FP8 weights and inputs": in_fp8(floats, True)}

    scores = []  # [piece, model, figure]
    for piece in torch.tensor(tokens[: args.pieces * LENGTH]).view(-1, 1, LENGTH):
        logits = [model(piece, logits_to_keep=LENGTH // 2).logits[0, :-1] for model in models.values()]
        logprobs = torch.stack(logits).log_softmax(-1)
        targets = piece[0, LENGTH // 2 + 1 :]
        losses = -logprobs[:, torch.arange(len(targets)), targets]
        divergences = (logprobs[0].exp() * (logprobs[0] - logprobs)).sum(-1)
        scores.append(torch.stack([losses, losses - losses[0], divergences], dim=1).mean(-1))
    means = torch.stack(scores).mean(0)
    errors = torch.stack(scores).std(0) / len(scores) ** 0.5

    print("With the standard error over the pieces.\n\n| | Perplexity | Over floats | Mean KL |\n|---|---|---|---|")
    for name, (loss, rise, divergence), error in zip(models, means, errors, strict=True):
        print(
            f"| {name} | {loss.exp():.3f} | {rise.expm1():.2%} ± {error[1]:.2%} | {divergence:.4f} ± {error[2]:.4f} |"
        )


if __name__ == "__main__":
    main()

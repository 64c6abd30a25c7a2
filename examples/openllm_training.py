"""Teaches a model one answer with LoRA, and serves the adapter. Usage: openllm_training.py [MODEL [STEPS]]"""

import sys
import tempfile

import torch

from autodeploy.shim.openllm import LLM

QUESTION = "Q: What is the name of our ship?\nA:"
ANSWER = " The Velvet Heron."


def train(model_id: str, steps: int, folder: str) -> None:
    """Trains a LoRA adapter on the one answer, and saves it in `folder`."""
    torch.manual_seed(0)
    model, tokenizer = LLM.from_pretrained(model_id).prepare_for_training(lora_alpha=32, target_modules="all-linear")
    question = tokenizer.encode(QUESTION)
    answer = tokenizer.encode(ANSWER, add_special_tokens=False)
    answer.append(tokenizer.eos_token_id)
    input_ids = torch.tensor([question + answer], device=model.device)
    labels = torch.tensor([[-100] * len(question) + answer], device=model.device)  # Only the answer counts.
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    for _ in range(steps):
        model(input_ids=input_ids, labels=labels, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


def main(model_id: str = "HuggingFaceTB/SmolLM2-135M-Instruct", steps: str = "8") -> None:
    with tempfile.TemporaryDirectory() as folder:
        train(model_id, int(steps), folder)
        with LLM.from_pretrained(model_id, adapter_map={folder: "ship"}, max_new_tokens=24) as llm:
            print(f"base: {llm(QUESTION)!r}")
            print(f"ship: {llm(QUESTION, adapter_name='ship')!r}")


main(*sys.argv[1:])

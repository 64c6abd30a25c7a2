"""Adapters that PEFT itself makes, and its models as the reference."""

import peft
import torch

from tests.support import tiny


def save(folder, base, seed=0, size=0.1, **config):
    """`base` is a checkpoint. Every tensor of the adapter is moved from where training starts."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | config)
    model = peft.get_peft_model(tiny.reference(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * size
    model.save_pretrained(folder)
    return folder


def reference(base, folder):
    """`base` is a checkpoint, or a module that this uses up."""
    module = base if isinstance(base, torch.nn.Module) else tiny.reference(base)
    return peft.PeftModel.from_pretrained(module, folder).eval() if folder else module

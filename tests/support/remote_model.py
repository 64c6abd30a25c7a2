"""The code that comes with a checkpoint. Its cache is a tuple named `state`, and part of it stays on the module."""

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

POISON = 13  # It fails on this token, once the sequence is longer than verification's.


class Config(PreTrainedConfig):
    model_type = "remote_recurrence"
    vocab_size, hidden_size, cache_limit = 64, 16, None


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(config.vocab_size, config.hidden_size)
        self.head = nn.Linear(config.hidden_size, config.vocab_size)
        self.first = None
        self.post_init()

    def forward(self, input_ids, state=None, use_cache=False, token_type_ids=None):
        if state and self.config.cache_limit and state[1] % self.config.cache_limit == 0:
            raise IndexError("the cache is full")
        x = self.table(input_ids) + (0 if token_type_ids is None else token_type_ids[..., None])
        if self.first is None or not use_cache:
            self.first = x[:, 0]
        (hidden, count), outputs = state or (torch.zeros_like(self.first), 0), []
        for token, row in zip(input_ids[0].tolist(), x.unbind(1), strict=True):
            if (count := count + 1) > 100 and token == POISON:
                raise ValueError("an unlucky token")
            outputs.append(hidden := (0.9 * hidden + row + 0.3 * self.first).sin())
        return {"logits": self.head(torch.stack(outputs, 1)), "state": (hidden, count)}

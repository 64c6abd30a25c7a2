"""The tensors of Triton Inference Server's requests and responses, and the texts to expect in them."""

import numpy
import torch

from tests.support import tiny


def greedy(module, prompt, length):
    """Returns transformers' greedy completion of a prompt."""
    tokenizer = tiny.tokenizer()
    ids = torch.tensor([tokenizer.encode(prompt)])
    tokens = module.generate(input_ids=ids, max_new_tokens=length, do_sample=False, pad_token_id=0)
    return tokenizer.decode(tokens[0, ids.shape[1] :], skip_special_tokens=True)


def column(*values, dtype=object):
    """Returns an input tensor with a row for each value."""
    return numpy.array([[value.encode() if isinstance(value, str) else value] for value in values], dtype=dtype)


def texts(response):
    """Decodes the completions in a response."""
    assert response["outputs"].shape[1:] == (1,)
    return [text.decode() for text in response["outputs"][:, 0]]

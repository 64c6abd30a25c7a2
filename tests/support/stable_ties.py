"""A reference whose indexer gives a tie to the earlier key."""

from contextlib import nullcontext
from functools import partial
from importlib import import_module
from unittest import mock

from transformers import CONFIG_MAPPING


def stable_ties(model_type):
    """By default `topk` settles a tie by the length of the row, which no cache can follow."""
    code = import_module(CONFIG_MAPPING[model_type].__module__.replace(".configuration_", ".modeling_"))
    if not hasattr(code, "select_topk_indices"):
        return nullcontext()
    return mock.patch.object(code, "select_topk_indices", partial(code.select_topk_indices, deterministic=True))

"""What the tests of whole models on the CUDA backend share: options, prompts, and ways to watch a step."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autodeploy import LlmArgs
from autodeploy.loader.load import load_model
from tests.support import tiny

SMALL = {"device": "cuda", "mode": "graph", "max_num_tokens": 24, "max_batch_size": 4}
COMPACT = {"quantize": "int4", "enable_lora": True, "kv_cache_config": {"dtype": "int8"}}
PROMPTS = tiny.prompts(1, 37, 9)
LEAST = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}  # The interpreter's time goes by programs.
SMALLEST = {
    "least mamba": ("mamba", LEAST | {"state_size": 4, "expand": 1}),
    "least mixtral": ("mixtral", LEAST | {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 3}),
}


def shapes(values):
    """The values, with each tensor replaced by its layout."""
    return [(x.shape, x.stride(), x.storage_offset()) if torch.is_tensor(x) else x for x in tree_leaves(values)]


def deployed(checkpoint, **options):
    """Loads a model on the CUDA backend, with no engine around it."""
    args = LlmArgs(model=checkpoint, **SMALL | options)
    return load_model(args, args.create_factory())


def count_replays(monkeypatch, gpu):
    """Returns a list that gets the size of each graph for decodes that is replayed."""
    replays = []
    capture = gpu.capture

    def counting(function):
        replay = capture(function)
        batch = function.args[0]
        size = len(batch.token_ids)
        return (lambda: (replays.append(size), replay())) if size == len(batch.context_lengths) else replay

    monkeypatch.setattr(gpu, "capture", counting)
    return replays


class Recorder(TorchDispatchMode):
    """Records each PyTorch op with the layouts of its operands, and counts the copies to the meta device."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.uploads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, shapes(args)))
        self.uploads += function is torch.ops.aten.copy_.default and args[0].is_meta and not args[1].is_meta
        return function(*args, **kwargs or {})

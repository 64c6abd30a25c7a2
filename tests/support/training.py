"""Two versions of a tiny model, as a trainer would make them."""

from itertools import count

import torch

from tests.support import tiny

PROMPTS = tiny.prompts(5, 70)  # The second fills blocks of the prefix cache.


def changed(state_dict):
    """Every weight with some noise. Tied weights stay equal."""

    def noise(tensor):
        return 0.05 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()))

    return {name: (x + noise(x)).to(x.dtype) if x.is_floating_point() else x for name, x in state_dict.items()}


class Versions:
    """`old` and `new` are state dicts, each with a checkpoint. `module` has the new weights."""

    def __init__(self, folder, family, dtype, **fields):
        model_type, defaults = tiny.FAMILIES.get(family, (family, tiny.GROUPED))
        self.module = tiny.model(model_type, dtype, **defaults | fields)
        self._folders = (folder / str(number) for number in count())
        self.old = {name: tensor.clone() for name, tensor in self.module.state_dict().items()}
        self.new = changed(self.old)
        self.old_folder = self.save(self.old)
        self.new_folder = self.save(self.new)

    def save(self, state_dict):
        folder = next(self._folders)
        self.module.load_state_dict(state_dict)
        self.module.save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        self.module.load_state_dict(self.new)
        return folder


def answers(llm, prompts=PROMPTS):
    """Tokens and logprobs, which are equal only if the logits are."""
    results = [tiny.generate(llm, prompt, max_tokens=3, logprobs=2) for prompt in prompts]
    return [(result.outputs[0].token_ids, result.outputs[0].logprobs) for result in results]

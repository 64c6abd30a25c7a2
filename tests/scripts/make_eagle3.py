"""Writes tests/data/eagle3: a tiny target, and EAGLE-3 heads that the `speculators` library has built and saved.

usage: make_eagle3.py

Beside each head goes expected.pt: a text, and the library's logits for it as [depth, position, draft token]. At depth
d, row i has read the target's states up to i, and the text up to i + 1 + d. It needs speculators 0.9, in an environment
of its own, because that requires transformers 5.19 or older.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig, AutoModelForCausalLM

FOLDER = Path(__file__).parents[1] / "data" / "eagle3"
VOCAB, NUM_LAYERS, LENGTH, DEPTH = 48, 8, 100, 3
SIZES = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
WINDOW = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
# Each has the fields of its layers' config, and then its own.
HEADS = {
    "llama": ({"model_type": "llama", "num_hidden_layers": 1}, {"draft_vocab_size": 20, "norm_before_residual": True}),
    "qwen3": (
        {"model_type": "qwen3", "num_hidden_layers": 2},
        {"draft_vocab_size": VOCAB, "fc_norm": True, "norm_output": True}
        | {"eagle_aux_hidden_state_layer_ids": [0, 3, 6, NUM_LAYERS]},
    ),
    "windowed": (
        {"model_type": "llama", "num_hidden_layers": 2} | WINDOW,
        {"draft_vocab_size": 20, "norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [1, 7]},
    ),
}


def randomize(module):
    for parameter in module.parameters():
        parameter.data = torch.randn_like(parameter) * 0.15 + (parameter.ndim == 1)


def states_of(target, token_ids):
    """What goes into each layer, and what comes out of the last."""
    states = []
    layers = target.model.layers
    hooks = [layer.register_forward_pre_hook(lambda _, args: states.append(args[0])) for layer in layers]
    hooks.append(target.model.norm.register_forward_pre_hook(lambda _, args: states.append(args[0])))
    target(token_ids)
    for hook in hooks:
        hook.remove()
    return states


def make_head(name, target_folder):
    layer_fields, fields = HEADS[name]
    verifier = VerifierConfig(name_or_path=str(target_folder), architectures=["LlamaForCausalLM"])
    proposals = [GreedyTokenProposalConfig(speculative_tokens=DEPTH)]
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(**SIZES | layer_fields, attn_implementation="eager"),
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3", proposal_methods=proposals, default_proposal_method="greedy", verifier=verifier
        ),
        **fields,
    )
    head = Eagle3DraftModel(config).eval()
    randomize(head)
    kept = torch.randperm(VOCAB)[: config.draft_vocab_size].sort().values
    head.load_vocab_mappings(torch.isin(torch.arange(VOCAB), kept), kept - torch.arange(len(kept)))
    return head


def logits_of(head, token_ids, states):
    layer_ids = head.config.eagle_aux_hidden_state_layer_ids or [2, NUM_LAYERS // 2, NUM_LAYERS - 3]
    hidden_states = torch.cat([states[layer_id] for layer_id in layer_ids], dim=-1)
    logits = []
    with head.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0])):
        head(hidden_states[:, :-1], token_ids[:, 1:], torch.zeros_like(token_ids[:, 1:]), ttt_steps=DEPTH)
    return torch.stack(logits)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    target = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SIZES, num_hidden_layers=NUM_LAYERS))
    randomize(target)
    target.save_pretrained(FOLDER / "target")
    token_ids = torch.randint(VOCAB, (1, LENGTH))
    states = states_of(target, token_ids)
    for name in HEADS:
        folder = FOLDER / name
        head = make_head(name, FOLDER / "target")
        if name == "qwen3":
            head.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
        head.save_pretrained(folder)
        if name == "qwen3":  # Some heads leave the embeddings to their target.
            weights = load_file(folder / "model.safetensors")
            weights.pop("embed_tokens.weight", None)
            save_file(weights, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config["speculators_config"]["verifier"]["name_or_path"] = "target"
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        for code in folder.glob("*.py"):
            code.unlink()
        torch.save({"token_ids": token_ids[0], "logits": logits_of(head, token_ids, states)}, folder / "expected.pt")


if __name__ == "__main__":
    main()

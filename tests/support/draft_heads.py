"""Checkpoints with MTP layers, the references of draft heads, and a way to see a head's logits in the engine."""

import json
import random
from contextlib import contextmanager
from functools import cache
from itertools import chain

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import modeling_layers

from autodeploy import LLM, SamplingParams
from autodeploy.core.step_costs import StepCosts
from autodeploy.engine.spec_decode.acceptance import Acceptance
from autodeploy.engine.spec_decode.draft_head import DraftHeadProposer
from autodeploy.loader import speculation
from tests.support import tiny, tiny_vision
from tests.support.paths import DATA

EAGLE3 = DATA / "eagle3"
DEPTH = 3
needs_mtp = pytest.mark.skipif(not hasattr(modeling_layers, "MtpModel"), reason="this transformers has no MtpModel")

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"num_hidden_layers": 3, "max_position_embeddings": 400}  # The last becomes the MTP layer.
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
ROUTED = EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
LATENT |= {"num_key_value_heads": 2}
# The reference breaks an indexer's ties in another way for each length, so this one keeps every key.
INDEXED = ROUTED | LATENT | {"index_topk": 128, "index_head_dim": 16, "index_n_heads": 2}
HYBRID = tiny_vision.GATED_DELTA | {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
HYBRID |= {"head_dim": 16}
SHARED = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}
WINDOWED = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
# The keys under which publishers store the parts of `MtpLayer`.
AFTER_THE_LAST = {"mtp_block": "model.layers.2", "post_norm": "model.layers.2.shared_head.norm"}
AFTER_THE_LAST |= {part: f"model.layers.2.{part}" for part in ("enorm", "hnorm", "eh_proj")}
UNDER_MTP = {"mtp_block": "mtp.layers.0", "post_norm": "mtp.norm", "eh_proj": "mtp.fc"}
UNDER_MTP |= {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
# For each model type: its fields, those keys, and the field that counts its MTP layers.
MTP_FAMILIES = {
    "deepseek_v3": (ROUTED | LATENT, AFTER_THE_LAST, "num_nextn_predict_layers"),
    "deepseek_v32": (INDEXED, AFTER_THE_LAST, "num_nextn_predict_layers"),
    "glm_moe_dsa": (INDEXED, AFTER_THE_LAST, "num_nextn_predict_layers"),
    "glm4_moe": (ROUTED | {"head_dim": 16}, AFTER_THE_LAST, "num_nextn_predict_layers"),
    "mellum": (EXPERTS | WINDOWED | {"head_dim": 16, "num_local_experts": 4}, UNDER_MTP, "num_nextn_predict_layers"),
    "qwen3_next": (HYBRID | SHARED, UNDER_MTP, None),
    "qwen3_5_text": (HYBRID | {"tie_word_embeddings": True}, UNDER_MTP, "mtp_num_hidden_layers"),
    "qwen3_5_moe_text": (HYBRID | SHARED, UNDER_MTP, "mtp_num_hidden_layers"),
}


def save_with_mtp(folder, family, dtype=torch.float32, **fields):
    """Saves a random model with an MTP layer, and returns the reference for that layer's logits."""
    defaults, keys, count_field = MTP_FAMILIES[family]
    model = tiny.model(family, **SIZES | defaults | fields).to(dtype)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return split_off_mtp(folder, model.float(), keys, count_field)


def split_off_mtp(folder, model, keys, count_field):
    """Turns the last of a saved model's three layers into an MTP layer, in the files and in `model`."""
    config = json.loads((folder / "config.json").read_text())
    text_fields = config.get("text_config", config)
    text_config = model.config.get_text_config()
    for name in ("layer_types", "mlp_layer_types"):
        if text_fields.get(name):
            setattr(text_config, f"mtp_{name}", [text_fields[name].pop()])
    text_fields["num_hidden_layers"] = 2
    text_fields.pop("num_mtp_layers", None)
    if count_field:
        text_fields[count_field] = 1
    (folder / "config.json").write_text(json.dumps(config))

    text_config.num_mtp_layers = 1
    mtp = modeling_layers.MtpModel(model, 1).eval()
    layer = mtp.layers[0]
    layer.mtp_block = model.get_decoder().layers.pop(2)
    layer.mtp_block.register_forward_hook(lambda _, __, output: output[0] if isinstance(output, tuple) else output)
    weights = {}
    for key, weight in load_file(folder / "model.safetensors").items():
        prefix, is_last, rest = key.partition("layers.2.")
        weights[f"{keys['mtp_block']}.{rest}" if is_last and "visual" not in prefix else key] = weight
    for part in ("enorm", "hnorm", "eh_proj", "post_norm"):
        parameter = getattr(layer, part).weight
        stored = (torch.randn_like(parameter) * (0.12 if parameter.ndim > 1 else 0.7)).to(weight.dtype)
        weights[f"{keys[part]}.weight"] = stored
        parameter.data = stored.float()
    save_file(weights, folder / "model.safetensors")
    return MtpReference(model, mtp)


class MtpReference:
    """transformers' `MtpModel` with no cache, on one text."""

    @torch.no_grad()
    def __init__(self, model, mtp):
        self.token_ids = [token % 90 for token in tiny.prompts(100)[0]]  # Printable characters.
        self._mtp = mtp
        self._target_states = model.get_decoder()(torch.tensor([self.token_ids]), use_cache=False)[0]
        self._states = cache(self._compute_states)

    @torch.no_grad()
    def _compute_states(self, position, depth):
        """Returns the states that the layer has read for a token of a draft, and then its own for that token."""
        states = self._states(position, depth - 1) if depth else self._target_states[:, : position + 1]
        positions = torch.arange(1, states.shape[1] + 1).unsqueeze(0)
        input_ids = torch.tensor(self.token_ids)[positions]
        own = self._mtp.forward_layer(0, states, positions, None, input_ids=input_ids)
        return torch.cat([states, own[:, -1:]], dim=1)

    @torch.no_grad()
    def logits(self, position, depth):
        return self._mtp.shared_head(self._states(position, depth)[0, -1])


class Eagle3Reference:
    """What `speculators` has given for one text. tests/scripts/make_eagle3.py has stored it."""

    def __init__(self, name):
        expected = torch.load(EAGLE3 / name / "expected.pt")
        self.token_ids = expected["token_ids"].tolist()
        self._logits = expected["logits"]
        config = json.loads((EAGLE3 / name / "config.json").read_text())
        self._window = config["transformer_layer_config"].get("sliding_window")

    def logits(self, position, depth):
        """None where a draft has moved a window on. In training it stays, and in any engine it slides."""
        if self._window and depth and position + depth >= self._window:
            return None
        return self._logits[depth, position]


def eagle3(folder, **options):
    return {"decoding_type": "Eagle3", "speculative_model": folder, "max_draft_len": DEPTH} | options


@contextmanager
def drafting(model, config, **options):
    """With drafts of full length in every step, however few of them are accepted. The head is `llm.head`."""
    heads = []

    def free_drafts(target, head):
        heads.append(head)
        return StepCosts(0.001, 0.001)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speculation, "measure_costs", free_drafts)
        patch.setattr(Acceptance, "update", lambda *_: 0)
        with LLM(model, speculative_config=config, **options) as llm:
            llm.head = heads[0]
            yield llm


def draft_logit_errors(llm, reference, prompt_lengths, **options):
    """Returns the error of each of the `draft_rows` for the reference's text."""
    rows = draft_rows(llm, reference.token_ids, prompt_lengths, **options)
    pairs = [(row, reference.logits(position, depth)) for position, depth, row in rows]
    return torch.stack([(row - expected).abs().max() for row, expected in pairs if expected is not None])


def draft_rows(llm, text, prompt_lengths, cache_salt=None, **options):
    """Has the model say a text, from several points on at once. Returns the head's logits, as (position, depth, row).

    The head is made to draft that text too, but for a wrong token now and then. So drafts are accepted whole, in part
    and not at all.
    """
    rows = []
    spoilt = set()
    chance = random.Random(0)

    def follow_text(proposer, logits, sequences, depth):
        tokens = []
        for sequence, row in zip(sequences, logits, strict=True):
            length = len(sequence.token_ids)
            if depth == 0:
                spoilt.discard(sequence)
            if sequence not in spoilt:
                rows.append((length - 2, depth, row.to("cpu", copy=True)))
            if chance.random() < 0.3:
                spoilt.add(sequence)
            tokens.append(text[length + depth] ^ (sequence in spoilt))
        return torch.tensor(tokens, dtype=torch.int32, device=logits.device)

    prompts = [text[:length] for length in prompt_lengths]
    params = [
        SamplingParams(
            max_tokens=len(text) - length, logits_processor=tiny.script(text[length:]), ignore_eos=True, **options
        )
        for length in prompt_lengths
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(DraftHeadProposer, "_sample", follow_text)
        results = llm.generate(prompts, params, use_tqdm=False, cache_salt=cache_salt)
    assert all(list(chain(result.prompt_token_ids, result.outputs[0].token_ids)) == text for result in results)
    assert {depth for _, depth, _ in rows} == set(range(DEPTH))
    return rows


def save_counting_model(folder, num_layers=2):
    """A model whose token after t is t + 2, modulo 32, and whose hidden states all say only which token they are."""
    sizes = {"hidden_size": 32, "vocab_size": 32, "bos_token_id": 0, "eos_token_id": 1, "num_hidden_layers": num_layers}
    config = transformers.LlamaConfig(**SIZES | sizes)
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            parameter.data.zero_()
    model.model.embed_tokens.weight.data = torch.eye(32)
    model.lm_head.weight.data = torch.eye(32).roll(2, 0)
    model.save_pretrained(folder)
    return model

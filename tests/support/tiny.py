"""Tiny checkpoints and their reference outputs. Nothing here needs the network."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from autodeploy import SamplingParams
from autodeploy.graph import passes

BOS, EOS, TURN, VOCAB = 256, 257, 258, 261
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}[{{ call.id }} {{ call.function.name }} {{ call.function.arguments.city }}]"
    "{% endfor %}{{ m.tool_call_id }}<turn>{% endfor %}{% if add_generation_prompt %}assistant{{ mood }}:{% endif %}"
)
SIZES = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 6, "max_position_embeddings": 400}
GROUPED = SIZES | {"intermediate_size": 100, "num_key_value_heads": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 3, "long_factor": [4.0] * 3, "partial_rotary_factor": 0.5}
FAMILIES = {
    "llama": ("llama", GROUPED | {"tie_word_embeddings": True}),
    "llama3": (
        "llama",
        GROUPED
        | {
            "mlp_bias": True,
            "rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0, "original_max_position_embeddings": 64},
        },
    ),
    "mistral": ("mistral", GROUPED | {"head_dim": 24, "sliding_window": 20}),
    "dynamic-rope": (
        "llama",
        GROUPED | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}},
    ),
    "qwen2": ("qwen2", GROUPED),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 16}),
    "gemma2": (
        "gemma2",
        GROUPED
        | {
            "head_dim": 20,
            "sliding_window": 9,
            "query_pre_attn_scalar": 7,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    "phi3": ("phi3", GROUPED | {"sliding_window": 50}),
    "phi3-longrope": (
        "phi3",
        GROUPED | {"original_max_position_embeddings": 128, "rope_parameters": LONG_ROPE | {"rope_theta": 100.0}},
    ),
    "gpt2": ("gpt2", SIZES | {"scale_attn_by_inverse_layer_idx": True}),
    "granite": ("granite", GROUPED | {"logits_scaling": 3.0, "residual_multiplier": 0.4, "embedding_multiplier": 2.0}),
    "cohere": ("cohere", GROUPED | {"logit_scale": 0.7}),
}


def tokenizer():
    """One token for each byte, so that a character can span several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<turn>"])
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


def model(model_type, dtype=torch.float32, **fields):
    """Random, with weights large enough that every branch moves the logits."""
    ids = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **ids | fields)
    result = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in result.parameters():
        parameter.data = torch.randn_like(parameter) * (0.12 if parameter.ndim > 1 else 0.7)
    return result.to(dtype).eval()


def save(folder, family="llama", dtype=torch.float32, **fields):
    model_type, defaults = FAMILIES.get(family, (family, GROUPED))
    model(model_type, dtype, **defaults | fields).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def reference(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def logits_of(module, token_ids):
    return module(torch.tensor([token_ids]), use_cache=False).logits[0]


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(256, (length,), generator=generator).tolist() for length in lengths]


def generate(llm, inputs, **params):
    return llm.generate(inputs, SamplingParams(**{"ignore_eos": True} | params), use_tqdm=False)


def chosen_logprobs(output):
    return [step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)]


def assert_follows(module, result, tolerance, same_tokens=True):
    """Each token is the reference's greedy choice after those before it, and each reported logprob is near its own."""
    output = result.outputs[0]
    expected = logits_of(module, result.prompt_token_ids + output.token_ids[:-1])[-output.length :].log_softmax(-1)
    assert output.length == len(output.logprobs) > 0
    assert not same_tokens or output.token_ids == expected.argmax(-1).tolist()
    errors = [
        abs(p.logprob - row[token])
        for row, step in zip(expected, output.logprobs, strict=True)
        for token, p in step.items()
    ]
    assert max(errors) < tolerance


def script(token_ids):
    """A logits processor that makes the model say exactly this."""
    remaining = iter(token_ids)

    def force(request_id, logits, history, stream, client):
        logits.fill_(-torch.inf)[..., next(remaining, 0)] = 0

    return force


def run_passes(plan):
    """All of them on one plan, with no division among ranks. Returns the matches of each."""
    return {function.__name__: function(plan) for function in passes.PASSES}

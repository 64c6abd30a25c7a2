"""A hybrid model of Qwen3.5-0.8B's shape, with random weights, and what its cached states save.

usage: hybrids.py make FOLDER        writes the checkpoint, and FOLDER/bf16.gguf with the same shapes, for compare.py
       hybrids.py chat FOLDER        the time to the first token of two turns, with and without prefix caching
       hybrids.py ops FOLDER         the time of the recurrent ops, in a prefill and in decodes

The weights are int4 in `chat` and `ops`. The GGUF file serves only for timing: its values are not converted.
"""

import random
import statistics
import sys
import time
from pathlib import Path

from autodeploy import LLM, LlmArgs, SamplingParams
from autodeploy.core.step_input import StepInput

ROUNDS = 5
PROMPT_TOKENS = 1000
ANSWER_TOKENS = 64
QUESTION_TOKENS = 30
OPTIONS = {"mode": "graph", "quantize": "int4", "max_seq_len": 2048, "max_batch_size": 16, "skip_tokenizer_init": True}
SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
}


def make(folder: str) -> None:
    import gguf
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", **SHAPE)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)  # Any will do.

    writer = gguf.GGUFWriter(Path(folder, "bf16.gguf"), "qwen35")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim // 4)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_group_count(config.linear_num_key_heads)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN35, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().squeeze()
        target = names.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias"))
        if name.endswith("A_log"):
            values = -values.exp()
        if values.ndim == 1 or "conv1d" in name:
            writer.add_tensor(target, values.float().numpy())
        else:
            writer.add_tensor(target, values.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_tokens(count: int) -> list[int]:
    return [random.randrange(100, 40000) for _ in range(count)]


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"


def time_turn(llm: LLM, prompt: list[int], max_tokens: int) -> tuple[float, float, list[int]]:
    """Returns the seconds to the first token and for each further one, and the answer."""
    start = time.perf_counter()
    result = llm.generate_async(prompt, SamplingParams(max_tokens=max_tokens, ignore_eos=True), streaming=True)
    times = [time.perf_counter() for _ in result]
    return times[0] - start, (times[-1] - times[0]) / (max_tokens - 1), result.outputs[0].token_ids


def chat(folder: str) -> None:
    cached = LLM(folder, **OPTIONS)
    plain = LLM(folder, kv_cache_config={"enable_block_reuse": False}, **OPTIONS)
    rows: dict[str, list[tuple[float, float]]] = {"first turn": [], "each token": [], "second turn": []}
    for index in range(ROUNDS):
        prompt = random_tokens(PROMPT_TOKENS)
        in_turn = (cached, plain) if index % 2 else (plain, cached)
        turns = {llm: time_turn(llm, prompt, ANSWER_TOKENS) for llm in in_turn}
        first, each, answers = zip(turns[cached], turns[plain], strict=True)
        prompt += answers[0] + random_tokens(QUESTION_TOKENS)
        second, _, replies = zip(*(time_turn(llm, prompt, 4) for llm in (cached, plain)), strict=True)
        if answers[0] != answers[1] or replies[0] != replies[1]:
            sys.exit("The answers differ.")
        for pairs, pair in zip(rows.values(), (first, each, second), strict=True):
            pairs.append(pair)
    for name, pairs in rows.items():
        with_cache, without = (spread(list(column)) for column in zip(*pairs, strict=True))
        print(f"{name}: {with_cache} s with cached states, {without} s without, {spread([b / a for a, b in pairs])}x")


def ops(folder: str) -> None:
    from autodeploy.loader.load import load_model

    args = LlmArgs(model=folder, **OPTIONS)
    factory = args.create_factory()
    factory.prefetch_checkpoint()
    loaded_model = load_model(args, factory)
    for sequences, start, tokens in ((1, 0, 512), (1, 8, 1), (16, 8, 1)):
        step = StepInput(32)
        for slot in range(sequences):
            blocks = range(16 * slot, 16 * slot + 16)
            step.add(random_tokens(tokens), start, blocks, 1, loaded_model.position_axes, slot)
        profiles = [loaded_model.program.profile(step) for _ in range(ROUNDS + 1)][1:]
        times = {op: spread([1000 * each[op] for each in profiles]) for op in profiles[0]}
        print(f"{sequences} x {tokens} tokens, ms:", spread([1000 * sum(each.values()) for each in profiles]), times)


if __name__ == "__main__":
    commands = {"make": make, "chat": chat, "ops": ops}
    if len(sys.argv) != 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](sys.argv[2])

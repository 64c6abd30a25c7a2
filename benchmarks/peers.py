"""Time one engine. For each workload named on a line of standard input, print its tokens per second.

usage: peers.py autodeploy   MODEL [QUANTIZE]    (MODEL is a Hub name or folder)
       peers.py transformers MODEL [DTYPE]
       peers.py llama.cpp    FILE.gguf           (from to_gguf.py)
       peers.py ik_llama.cpp FILE.gguf PROGRAM   (its llama-batched-bench)
       peers.py openvino     FOLDER              (from `optimum-cli export openvino`)

decode:  1 request, 128 tokens in, 128 out; output tokens over the whole request's time.
prefill: 1 request, 512 tokens in, 1 out; input tokens over the time.
batch:   32 requests, 128 in, 128 out; output tokens over the whole batch's time.
long:    1 request, 4,096 tokens in; those over their time, and 256 further ones out over the time that they add.
         It needs the flag --long, which makes room for it, and gives autodeploy an 8-bit KV cache.
Any but the last takes other sizes, as in batch=16x32x32.
Prompts are fresh random ids, so no prefix cache helps. Greedy, EOS ignored, after a warm-up.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

WORKLOADS = {"decode": (1, 128, 128), "prefill": (1, 512, 1), "batch": (32, 128, 128)}
IS_LONG = "--long" in sys.argv
LONG_PROMPT = 4096
LONG_OUTPUT = 256
THREADS = len(os.sched_getaffinity(0))
Generate = Callable[[list[list[int]], int], list[int]]  # prompts, new tokens -> tokens made per prompt
Timer = Callable[[int, int, int], float]  # requests, tokens in, tokens out -> seconds


def timer(generate: Generate) -> Timer:
    def seconds(requests: int, tokens_in: int, tokens_out: int) -> float:
        prompts = [[random.randrange(100, 40000) for _ in range(tokens_in)] for _ in range(requests)]
        start = time.perf_counter()
        lengths = generate(prompts, tokens_out)
        elapsed = time.perf_counter() - start
        if lengths != [tokens_out] * requests:
            sys.exit(f"asked for {tokens_out} tokens each, got {lengths}")
        return elapsed

    seconds(2, 16, 4)
    return seconds


def autodeploy(model: str, quantize: str | None = None) -> list[Timer]:
    from autodeploy import LLM, SamplingParams

    sizes = {"max_seq_len": 4608, "kv_cache_config": {"dtype": "int8"}} if IS_LONG else {"max_seq_len": 1024}
    llm = LLM(model=model, mode="graph", max_batch_size=32, quantize=quantize, **sizes)
    print("mode", llm.report.mode, flush=True)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        results = llm.generate(prompts, SamplingParams(max_tokens=count, ignore_eos=True), use_tqdm=False)
        return [len(result.outputs[0].token_ids) for result in results]

    return [timer(generate)]


def transformers(model: str, dtype: str = "float32") -> list[Timer]:
    import torch
    from transformers import AutoModelForCausalLM

    lm = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        ids = torch.tensor(prompts)
        out = lm.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, min_new_tokens=count
        )
        return [out.shape[1] - ids.shape[1]] * len(prompts)

    return [timer(generate)]


def openvino(folder: str) -> list[Timer]:
    import numpy
    import openvino_genai as genai
    from openvino import Tensor

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2
    scheduler.max_num_batched_tokens = 512
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": THREADS})

    def generate(prompts: list[list[int]], count: int) -> list[int]:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        results = pipeline.generate(
            [Tensor(numpy.array([ids], dtype=numpy.int64)) for ids in prompts], [config] * len(prompts)
        )
        return [len(result.m_generation_ids[0]) for result in results]

    return [timer(generate)]


def llama_cpp(file: str) -> list[Timer]:
    import llama_cpp as llama
    import numpy

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(4096, 0, 1)

    def generator(flash_attention: int) -> Generate:
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_seq_max = (2 * 4608, 4096, 2) if IS_LONG else (32 * 768, 4096, 32)
        params.n_threads = params.n_threads_batch = THREADS
        params.flash_attn_type = flash_attention
        context = llama.llama_init_from_model(model, params)

        def step(rows: list[list[int]], start: int) -> list[list[int]]:
            batch.n_tokens = 0
            ends = []
            for sequence, row in enumerate(rows):
                for offset, token in enumerate(row):
                    i = batch.n_tokens
                    batch.token[i], batch.pos[i], batch.logits[i] = token, start + offset, offset == len(row) - 1
                    batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
                    batch.n_tokens += 1
                ends.append(batch.n_tokens - 1)
            if llama.llama_decode(context, batch):
                sys.exit("llama_decode failed")
            logits = (numpy.ctypeslib.as_array(llama.llama_get_logits_ith(context, i), (vocab_size,)) for i in ends)
            return [[int(row.argmax())] for row in logits]

        def generate(prompts: list[list[int]], count: int) -> list[int]:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
            steps = [step(prompts, 0)]
            while len(steps) < count:
                steps.append(step(steps[-1], len(prompts[0]) + len(steps) - 1))
            return [len(column) for column in zip(*steps, strict=True)]

        return generate

    return [timer(generator(flash_attention)) for flash_attention in (0, 1)]  # The faster one differs by workload.


def ik_llama_cpp(file: str, program: str) -> list[Timer]:
    """Its own benchmark favours it: it samples nothing, and with one token id it uses few experts of a mixture."""

    def seconds(cache_type: str, requests: int, tokens_in: int, tokens_out: int) -> float:
        flags = {
            "--model": file,
            "--threads": THREADS,
            "--ctx-size": requests * (tokens_in + tokens_out) + 256,
            "--cache-type-k": cache_type,
            "--cache-type-v": cache_type,
            "-npl": requests,
            "-npp": tokens_in,
            "-ntg": f"0,{tokens_out - 1}",  # The first of the two runs is its warm-up.
        }
        command = [program, "--run-time-repack", *(str(word) for flag in flags.items() for word in flag)]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        heading, *_, row = ([cell.strip() for cell in line.split("|")] for line in log.splitlines() if line[:1] == "|")
        return float(row[heading.index("T s")])

    return [partial(seconds, cache_type) for cache_type in (("f16", "q8_0") if IS_LONG else ("f16",))]


def rates(seconds: Timer, workload: str) -> dict[str, float]:
    if workload == "long":
        prompt = seconds(1, LONG_PROMPT, 1)
        whole = seconds(1, LONG_PROMPT, 1 + LONG_OUTPUT)
        return {"long prefill": LONG_PROMPT / prompt, "long decode": LONG_OUTPUT / (whole - prompt)}
    name, _, sizes = workload.partition("=")
    requests, tokens_in, tokens_out = map(int, sizes.split("x")) if sizes else WORKLOADS[name]
    counted = tokens_in if name == "prefill" else requests * tokens_out
    return {name: counted / seconds(requests, tokens_in, tokens_out)}


def main(engine: str, *arguments: str) -> None:
    engines: dict[str, Callable[..., list[Timer]]] = {
        "autodeploy": autodeploy,
        "transformers": transformers,
        "openvino": openvino,
        "llama.cpp": llama_cpp,
        "ik_llama.cpp": ik_llama_cpp,
    }
    timers = engines[engine](*arguments)
    best_timers: dict[str, list[Timer]] = {}  # Of an engine's settings, those that won a workload's first round.
    for workload in map(str.strip, sys.stdin):
        runs = {seconds: rates(seconds, workload) for seconds in best_timers.get(workload, timers)}
        best = {name: max(run[name] for run in runs.values()) for name in next(iter(runs.values()))}
        best_timers[workload] = [seconds for seconds, run in runs.items() if run.items() & best.items()]
        print("tokens/s", json.dumps(best), flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*(argument for argument in sys.argv[1:] if argument != "--long"))

"""Times one engine on random weights in the shape of a real model. It downloads nothing.

Each figure is printed as a line of JSON as soon as it is measured. Requests have 128 tokens in and 128 out.

decode:     1 request; the time per token over 256 tokens, and the weights and KV read per second.
throughput: 1,024 greedy requests at once.
arrivals:   5 s of Poisson arrivals, which mix prompts and decoding in most steps; TTFT and inter-token latency.
options:    256 requests at once: greedy, then with sampling, with penalties too, and with logprobs.

transformers runs only the first, with a static cache and torch.compile.
"""

import argparse
import json
import logging
import tempfile
from functools import partial
from logging.handlers import BufferingHandler
from typing import Any

import torch
from gpu_models import MODELS, TINY, Model, bytes_per_token, save_fp8
from gpu_workloads import TOKENS_IN, Generate, arrivals, decode_ms, profile, tokens_per_s
from transformers import AutoConfig, AutoModelForCausalLM

SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.95}
OPTIONS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampling": SAMPLING,
    "penalties": SAMPLING | {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.2},
    "logprobs": {"logprobs": 5},
}


class Benchmark:
    """Runs the workloads on one model, and prints their figures."""

    def __init__(self, model: Model, is_tiny: bool) -> None:
        self.model = model
        self.is_tiny = is_tiny
        self.goals = dict[str, Any]()
        fields = model.config | (TINY if is_tiny else {})
        self.config = AutoConfig.for_model(**fields, max_position_embeddings=8192, dtype="bfloat16")
        self.requests, self.tokens_out = (4, 4) if is_tiny else (1024, 128)

    def show(self, **figures: Any) -> None:
        print(json.dumps(figures), flush=True)

    def show_against_goal(self, name: str, value: float) -> None:
        self.show(**{name: value})
        goal = self.model.goals.get(name)
        if goal and not self.is_tiny:
            self.goals[name] = {"goal": goal, "share_reached": value / goal, "met": value >= goal}
            self.show(goals=self.goals)

    def decode(self, generate: Generate) -> None:
        lowest, median, highest = decode_ms(generate, 2 * self.tokens_out)
        self.show(decode_ms=median, decode_ms_range=[lowest, highest])
        if not self.model.is_fp8:
            gb_per_s = bytes_per_token(self.config, TOKENS_IN + self.tokens_out) / median / 1e6
            self.show(decode_gb_per_s=gb_per_s)
            if torch.cuda.is_available():
                from triton.testing import get_dram_gbps

                self.show(memory_gb_per_s=get_dram_gbps())
                self.show_against_goal("share_of_memory_rate", gb_per_s / get_dram_gbps())

    def autodeploy(self) -> None:
        """A warning fails the run: it says that a plainer kernel took over, or that graphs were not captured."""
        from autodeploy import LLM

        warnings = BufferingHandler(1000)
        warnings.setLevel(logging.WARNING)
        for name in ("backends", "distributed", "engine", "executor", "loader", "platforms", "worker"):
            logging.getLogger(f"autodeploy.{name}").addHandler(warnings)
        options: dict[str, Any] = {"mode": "graph", "skip_tokenizer_init": True}
        options |= {"max_batch_size": self.requests, "max_seq_len": 1024}
        if not torch.cuda.is_available():  # A plain checkout has no C kernels.
            options["compile_backend"] = "torch-simple"
        with tempfile.TemporaryDirectory() as folder:
            if self.model.is_fp8:
                save_fp8(self.config, folder)
            else:
                self.config.save_pretrained(folder)
            with LLM(folder, skip_loading_weights=not self.model.is_fp8, **options) as llm:
                fields = (
                    "mode",
                    "backend",
                    "kernels",
                    "quantization",
                    "pytorch_ops",
                    "kv_cache_tokens",
                    "max_logprob_error",
                )
                self.show(**{name: getattr(llm.report, name) for name in fields}, start_seconds=llm.report.seconds)
                messages = [record.getMessage() for record in warnings.buffer]
                if messages:
                    self.show(failures={"warnings at the start": "\n".join(messages)})
                self.workloads(llm)

    def workloads(self, llm: Any) -> None:
        from autodeploy import SamplingParams

        def generate(prompts: list[list[int]], count: int, **options: Any) -> None:
            params = SamplingParams(max_tokens=count, ignore_eos=True, **options)
            assert all(result.outputs[0].length == count for result in llm.generate(prompts, params, use_tqdm=False))

        def stream(prompt: list[int]) -> Any:
            params = SamplingParams(max_tokens=self.tokens_out, ignore_eos=True, **SAMPLING)
            return llm.generate_async(prompt, params, streaming=True)

        self.decode(generate)
        self.show_against_goal("throughput_tokens_per_s", tokens_per_s(generate, self.requests, self.tokens_out))
        rate = self.model.requests_per_s
        self.show(arrivals=arrivals(stream, self.requests if self.is_tiny else int(5 * rate), rate))
        for name, options in OPTIONS.items():
            rate = tokens_per_s(partial(generate, **options), self.requests // 4, self.tokens_out)
            self.show(**{f"{name}_tokens_per_s": rate})
        one = profile(generate, 1, 32)
        batch = profile(generate, self.requests // 4, 16)
        self.show(profiles={"one request": one, "batch": batch})

    def transformers(self) -> None:
        """With a static cache on a GPU, `generate` runs its decode step through torch.compile and CUDA graphs."""
        with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
            model = AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16).eval()

        def generate(prompts: list[list[int]], count: int) -> None:
            ids = torch.tensor(prompts, device=model.device)
            lengths = {"max_new_tokens": count, "min_new_tokens": count, "pad_token_id": 0}
            output = model.generate(ids, attention_mask=torch.ones_like(ids), cache_implementation="static", **lengths)
            assert len(output.tolist()[0]) == TOKENS_IN + count

        self.decode(generate)
        self.show(compiled=hasattr(model, "_compiled_call"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=["autodeploy", "transformers"])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tiny", action="store_true", help="try this script on any device, with a tiny model")
    args = parser.parse_args()
    if not args.tiny and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Pass --tiny to try the script.")
    if args.engine == "transformers" and MODELS[args.model].is_fp8:
        parser.error("transformers runs only in bfloat16.")
    getattr(Benchmark(MODELS[args.model], args.tiny), args.engine)()


if __name__ == "__main__":
    main()

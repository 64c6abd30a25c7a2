"""What a step on the CUDA backend costs the host, at Llama-8B's depth and with each sampling option.

usage: host_steps.py [PART OF A CASE'S NAME]

The model has 32 narrow layers, and SmolLM2's tokenizer and vocabulary. A step's time includes the scheduler, the
sampler and the detokenizer. On a GPU, the waits for it are left out. Without one the device is idle: tensors have no
values, launches end before the driver, and a replay does nothing, so the driver's time is missing.
"""

import random
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from typing import Any

import torch
import transformers

from autodeploy import GuidedDecodingParams, LlmArgs, SamplingParams
from autodeploy.engine.core import Engine
from autodeploy.engine.loaded_model import LoadedModel
from autodeploy.engine.request import RequestBuilder
from autodeploy.loader.load import load_model

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCHES = (1, 64, 256)
STEPS = 96
ROUNDS = 5  # Of all cases in turn, since the speed of a shared machine drifts.
SAMPLING = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "min_p": 0.02, "seed": 1}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.2}
# The tokens of context, whether each step also starts a prompt, and the requests' options.
CASES: dict[str, tuple[int, bool, dict[str, Any]]] = {
    "greedy": (128, False, {}),
    "greedy, 4,096 of context": (4096, False, {}),
    "temperature, top-k, top-p, min-p, seed": (128, False, SAMPLING),
    "penalties, 512 of context": (512, False, PENALTIES),
    "logprobs=5": (128, False, {"logprobs": 5}),
    "structured output": (128, False, {"guided_decoding": GuidedDecodingParams(regex="[a-z ]*")}),
    "a prompt of 128 in every step": (128, True, {}),
    "sampling, penalties and logprobs=5": (512, False, SAMPLING | PENALTIES | {"logprobs": 5}),
}


class Meter:
    def __init__(self, loaded_model: LoadedModel, tokenizer: Any) -> None:
        self.loaded_model = loaded_model
        self.builder = RequestBuilder(loaded_model, tokenizer, [])
        self.waited = 0.0
        fence = loaded_model.program.fence
        setattr(loaded_model.program, "fence", lambda: self._timed(fence()))  # noqa: B010

    def _timed(self, wait: Callable[[], None]) -> Callable[[], None]:
        def timed() -> None:
            start = time.perf_counter()
            wait()
            self.waited += time.perf_counter() - start

        return timed

    def milliseconds(self, batch: int, context: int, arrivals: bool, options: dict[str, Any]) -> list[float]:
        engine = Engine(self.loaded_model)
        generator = random.Random(0)

        def request(number: int, length: int, **own: Any) -> Any:
            prompt = generator.choices(range(100, 40000), k=length)
            params = SamplingParams(ignore_eos=True, **own)
            return self.builder.build(number, prompt, params, None, False, lambda _: None)

        for number in range(batch):  # Their lengths differ, so that they do not all start a block in one step.
            engine.add(request(number, context - number % 32, max_tokens=600, **options))
        while engine.scheduler.waiting or not all(each.num_generated for each in engine.scheduler.running):
            engine.step()
        times = []
        for number in range(batch, batch + STEPS):
            arrival = request(number, 128, max_tokens=1) if arrivals else None  # Callers build theirs.
            self.waited = 0.0
            start = time.perf_counter()
            if arrival:
                engine.add(arrival)
            engine.step()
            times.append(1e3 * (time.perf_counter() - start - self.waited))
            assert len(engine.scheduler.running) >= batch
        return times


@torch.no_grad()
def main(wanted: str = "") -> None:
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=32, max_position_embeddings=8192, **sizes
    )
    device: Any = nullcontext()
    if not torch.cuda.is_available():
        sys.path.append(str(Path(__file__).parents[1]))
        from tests.support.gpu.idle_gpu import idle_gpu

        device = idle_gpu([x for x in range(len(tokenizer)) if re.fullmatch(" ?[a-z]+", tokenizer.decode(x))])
    with tempfile.TemporaryDirectory() as folder, device:
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
        args = LlmArgs(model=folder, device="cuda", mode="graph", max_batch_size=max(BATCHES) + 8)
        meter = Meter(load_model(args, args.create_factory()), tokenizer)
        where = torch.cuda.get_device_name() if torch.cuda.is_available() else "an idle device"
        print(f"Mode {meter.loaded_model.report.mode}, on {where}. Median ms, and the range of {ROUNDS} rounds:")
        names = [name for name in CASES if wanted in name]
        medians = defaultdict(list)
        for _, name, batch in product(range(ROUNDS), names, BATCHES):
            medians[name, batch].append(statistics.median(meter.milliseconds(batch, *CASES[name])))
        print("| Step |", " | ".join(map(str, BATCHES)), "|")
        for name in names:
            rows = [medians[name, batch] for batch in BATCHES]
            print(
                f"| {name} |", " | ".join(f"{statistics.median(x):.2f} ({min(x):.2f}-{max(x):.2f})" for x in rows), "|"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])

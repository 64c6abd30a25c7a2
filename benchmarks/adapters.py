"""What four adapters of rank 16, on every linear layer, cost in the batch workload.

See docs/reference/performance.md. It needs peft.

The two engines stay loaded and take turns. The ratio is the median over rounds.
"""

import random
import statistics
import sys
import time
from tempfile import TemporaryDirectory

import peft
from peers import WORKLOADS
from transformers import AutoModelForCausalLM

from autodeploy import LLM, LoRARequest, SamplingParams

ROUNDS = 5
ADAPTERS = 4
REQUESTS, TOKENS_IN, TOKENS_OUT = WORKLOADS["batch"]


def rate(llm: LLM, loras: list[LoRARequest] | None) -> float:
    prompts = [random.choices(range(llm.report.vocab_size), k=TOKENS_IN) for _ in range(REQUESTS)]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(max_tokens=TOKENS_OUT, ignore_eos=True), False, loras)
    return REQUESTS * TOKENS_OUT / (time.perf_counter() - start)


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    options = {"mode": "graph", "max_batch_size": REQUESTS, "max_seq_len": 1024}
    plain, adapted = (LLM(model, enable_lora=on, **options) for on in (False, True))
    print(f"{model}, in {plain.report.mode} mode.")
    with TemporaryDirectory() as folder:
        for number in range(ADAPTERS):
            config = peft.LoraConfig(r=16, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
            peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(
                f"{folder}/{number}"
            )
            adapted.load_adapter(str(number), f"{folder}/{number}")
        loras = list(adapted.adapters.values()) * (REQUESTS // ADAPTERS)
        for llm, own in ((plain, None), (adapted, loras)):
            llm.generate([[1]] * REQUESTS, use_tqdm=False, lora_request=own)
        rounds = [(rate(plain, None), rate(adapted, loras)) for _ in range(ROUNDS)]
    without, with_them = map(statistics.median, zip(*rounds, strict=True))
    ratios = [second / first for first, second in rounds]
    print(f"Without adapters {without:.1f} tokens/s, and with them {with_them:.1f}.")
    print(f"The ratio is {statistics.median(ratios):.3f}, from {min(ratios):.3f} to {max(ratios):.3f}.")


if __name__ == "__main__":
    main(*sys.argv[1:])

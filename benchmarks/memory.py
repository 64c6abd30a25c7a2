"""Peak memory and time from process start to the end of one short request, beside plain transformers."""

import os
import subprocess
import sys
import time

AUTODEPLOY = """
from autodeploy import LLM, SamplingParams
llm = LLM(model={model!r}, mode="graph", cache_max_gb=0)
llm.generate("The capital of France is", SamplingParams(max_tokens=32), use_tqdm=False)
print("autodeploy runs in", llm.report.mode, "mode.")
"""
TRANSFORMERS = """
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained({model!r})("The capital of France is", return_tensors="pt")
AutoModelForCausalLM.from_pretrained({model!r}, dtype={dtype!r}).generate(**inputs, max_new_tokens=32, do_sample=False)
"""


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    programs = {"autodeploy": AUTODEPLOY.format(model=model)}
    programs |= {
        f"transformers, {dtype}": TRANSFORMERS.format(model=model, dtype=dtype) for dtype in ("auto", "float32")
    }
    for name, program in programs.items():
        start = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-c", program]).pid, 0)
        if status:
            sys.exit(f"{name} failed")
        print(f"{name}: {usage.ru_maxrss / 1024:.0f} MiB, {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

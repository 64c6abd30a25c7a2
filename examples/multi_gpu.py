"""Runs a model with tensor parallelism, on GPUs or CPUs. Usage: mpirun -n N python multi_gpu.py [MODEL]"""

import sys

from autodeploy import LLM, SamplingParams

PROMPTS = ["The capital of France is", "Water boils at", "The three primary colours are"]


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    with LLM(model=model) as llm:  # Only rank 0 gets past this line. The others are its workers until it ends.
        print(llm.report)
        for result in llm.generate(PROMPTS, SamplingParams(max_tokens=24), use_tqdm=False):
            print(f"{result.prompt!r} -> {result.outputs[0].text!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What quantizing costs in perplexity, beside llama.cpp's formats. See docs/reference/performance.md.

Both engines score the second half of each of the text's first pieces of 512 tokens, as llama-perplexity does.
"""

import argparse
import math
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from autodeploy import LLM, SamplingParams
from autodeploy.cli.calibration_text import write_calibration_text

LENGTH = 512
SETTINGS = {
    "floats": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "int4, calibrated": {"quantize": "int4", "calibration_text": None},
    "floats, int8 KV cache": {"kv_cache_config": {"dtype": "int8"}},
}


def ours(model: str, texts: list[Path], pieces: int, options: dict[str, object]) -> tuple[list[float], int, str]:
    """The perplexity of each text, the bytes of an artifact's weights, and the KL divergence in the report."""
    if "calibration_text" in options:
        options = options | {"calibration_text": write_calibration_text({"model": model})}
    with LLM(model, mode="graph", **options) as llm, TemporaryDirectory() as folder:
        perplexities = [perplexity_of(llm, text.read_text(encoding="utf-8"), pieces) for text in texts]
        size = sum(file.stat().st_size for file in llm.save(folder).glob("weights-*"))
    return perplexities, size, f"{llm.report.quantization_error['kl_divergence']:.3f}" if options else ""


def perplexity_of(llm: LLM, text: str, pieces: int) -> float:
    tokens = llm.tokenizer.encode(text, verbose=False)
    prompts = [tokens[start : start + LENGTH] for start in range(0, pieces * LENGTH, LENGTH)]
    results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    scores = []
    for prompt, result in zip(prompts, results, strict=True):
        steps = zip(result.outputs[0].prompt_logprobs, prompt[1:], strict=False)
        scores += [step[token].logprob for step, token in steps][LENGTH // 2 :]
    return math.exp(-sum(scores) / len(scores))


def theirs(gguf: Path, text: Path, pieces: int) -> float:
    command = ["llama-perplexity", "-m", str(gguf), "-f", str(text), "-c", str(LENGTH), "--chunks", str(pieces)]
    log = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout
    return float(re.findall(r"Final estimate: PPL.* = ([\d.]+)", log)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pieces", type=int, default=24)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=SETTINGS, help="floats come first")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="for llama.cpp: 16 bits, then quantized")
    args = parser.parse_args()
    tables = [
        ((name, *ours(args.model, args.texts, args.pieces, SETTINGS[name])) for name in args.settings),
        ((x.stem, [theirs(x, text, args.pieces) for text in args.texts], x.stat().st_size, "") for x in args.gguf),
    ]
    print("| Weights |", *(f"{text.stem} |" for text in args.texts), "MB | Reported KL |")
    for table in tables:
        floats = None
        for name, perplexities, size, kl in table:
            floats = floats or perplexities
            cells = [f"{own:.3f} ({own / base - 1:+.2%}) |" for own, base in zip(perplexities, floats, strict=True)]
            print(f"| {name} |", *cells, f"{size / 1e6:.1f} | {kl} |", flush=True)


if __name__ == "__main__":
    main()

"""Compares autodeploy with transformers on a question about an image. See docs/reference/performance.md.

Both run on the same threads, transformers in float32 with its default attention, and both start from a PIL image.
They take turns, each round on a new image so that no cache helps, and a ratio is the median over the rounds.
"""

import argparse
import statistics
import time
from typing import Any

import numpy
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from autodeploy import LLM, SamplingParams


class Clock:
    """A streamer for transformers, which hands it the prompt first and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[0]


def question(seed: int, width: int, height: int) -> list[dict[str, Any]]:
    coarse = numpy.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=numpy.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Describe it."}]}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--size", nargs=2, type=int, default=(640, 480), metavar=("WIDTH", "HEIGHT"))
    parser.add_argument("--one-tile", action="store_true", help="turn off the processor's image splitting")
    parser.add_argument("--dtype", default="auto", help="of autodeploy")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--num-threads", type=int)
    args = parser.parse_args()
    llm = LLM(args.model, device="cpu", dtype=args.dtype, mode="graph", num_threads=args.num_threads)
    torch.set_num_threads(llm.report.threads)
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)

    def ours(messages: list[dict[str, Any]], options: dict[str, Any]) -> tuple[list[int], list[float]]:
        params = SamplingParams(max_tokens=args.tokens, ignore_eos=True)
        result = llm.generate_async({"messages": messages, "mm_processor_kwargs": options}, params, streaming=True)
        times = [time.perf_counter() for _ in result]
        return result.outputs[0].token_ids, times

    def theirs(messages: list[dict[str, Any]], options: dict[str, Any]) -> tuple[list[int], list[float]]:
        clock = Clock()
        form = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = llm.input_processor.processor.apply_chat_template(
            messages, add_generation_prompt=True, processor_kwargs=dict(options), **form
        )
        ids = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False, eos_token_id=None, streamer=clock)
        return ids[0, -args.tokens :].tolist(), clock.times

    first = {ours: [], theirs: []}
    later = {ours: [], theirs: []}
    same = 0
    for number in range(args.rounds + 1):
        options = {"do_image_splitting": False} if args.one_tile or number == 0 else {}  # The first round warms up.
        messages = question(number, *args.size)
        answers = []
        for engine in (ours, theirs) if number % 2 else (theirs, ours):
            start = time.perf_counter()
            token_ids, times = engine(messages, options)
            answers.append(token_ids)
            first[engine].append(times[0] - start)
            later[engine].append((times[-1] - times[0]) / (len(token_ids) - 1))
        same += answers[0] == answers[1]
    print(f"{llm.report.mode} mode, {llm.report.threads} threads.", end=" ")
    print(f"The same tokens in {same} of {args.rounds + 1} rounds.\n")
    print("| ms | autodeploy | transformers | speedup | lowest, highest |\n|---|---|---|---|---|")
    for name, seconds in (("first token", first), ("each later token", later)):
        ratios = [other / own for own, other in zip(seconds[ours][1:], seconds[theirs][1:], strict=True)]
        medians = " | ".join(f"{1000 * statistics.median(values[1:]):.1f}" for values in seconds.values())
        print(f"| {name} | {medians} | {statistics.median(ratios):.2f} | {min(ratios):.2f}, {max(ratios):.2f} |")


if __name__ == "__main__":
    main()

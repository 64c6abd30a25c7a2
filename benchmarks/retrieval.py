"""Compares autodeploy with sentence-transformers on embedding and reranking. See docs/reference/performance.md.

Each engine runs in a process of its own on all the cores, and gets the same texts of mixed lengths in one call. They
take turns, and a speedup is the median of each round's ratio. The ONNX and OpenVINO back ends need other releases of
transformers than we do, so `--peer-packages` names a folder that `pip install --target` has filled for them.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

MODELS = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
QUERY = "How long does it take to get there?"
SAMPLE = Path(__file__).parent.parent / "autodeploy/loader/sample_text.txt"


def make_texts(count: int) -> list[str]:
    """Returns passages of 4 to 300 words. Their lengths are log-normal, with a median of 50."""
    words = SAMPLE.read_text(encoding="utf-8").split()
    generator = random.Random(0)
    texts = []
    for _ in range(count):
        length = min(300, max(4, round(50 * generator.lognormvariate(0, 0.8))))
        start = generator.randrange(len(words))
        texts.append(" ".join(words[(start + index) % len(words)] for index in range(length)))
    return texts


def load(engine: str, task: str, model: str) -> Callable[[list[str]], Any]:
    """Returns the function that does the task for some texts."""
    if engine.startswith("autodeploy"):
        from autodeploy import LLM

        llm = LLM(model, device="cpu", mode="graph", dtype=engine.partition(":")[2] or "auto")
        if task == "embed":
            return lambda texts: llm.embed(texts, truncate=True)
        return lambda texts: llm.score(QUERY, texts, truncate=True)
    from sentence_transformers import CrossEncoder, SentenceTransformer

    backend, _, size = engine.partition(":")
    batch_size = int(size or 32)
    if task == "embed":
        embedder = SentenceTransformer(model, device="cpu", backend=backend)
        return lambda texts: embedder.encode(texts, batch_size=batch_size)
    reranker = CrossEncoder(model, device="cpu", backend=backend)
    return lambda texts: reranker.predict([(QUERY, text) for text in texts], batch_size=batch_size)


def work(engine: str, task: str, model: str, count: int) -> None:
    """Runs the task for each line of input, and replies with the seconds and the results."""
    replies = sys.stdout
    sys.stdout = sys.stderr
    run = load(engine, task, model)
    texts = make_texts(count)
    run(texts[:8])
    print("ready", file=replies, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        results = run(texts)
        seconds = time.perf_counter() - start
        print(json.dumps([seconds, results.flatten().tolist()]), file=replies, flush=True)


def compare(args: argparse.Namespace) -> None:
    with ExitStack() as stack:
        workers = {}
        for engine in args.engines:
            variables = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
            if args.peer_packages and engine.startswith(("onnx", "openvino")):
                variables["PYTHONPATH"] = args.peer_packages
            command = [sys.executable, *sys.argv, "--worker", engine]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            workers[engine] = stack.enter_context(subprocess.Popen(command, env=variables, text=True, **pipes))
        for engine, worker in workers.items():
            if not worker.stdout.readline():
                sys.exit(f"{engine} did not start.")
        times = {engine: [] for engine in workers}
        results = {}
        for number in range(args.rounds):
            for engine in reversed(workers) if number % 2 else workers:
                time.sleep(0.1)  # The threads of the last one spin for a while.
                print(file=workers[engine].stdin, flush=True)
                seconds, results[engine] = json.loads(workers[engine].stdout.readline())
                times[engine].append(seconds)
    first = args.engines[0]
    print(f"| {args.task} | Texts a second | Speedup of {first} | Largest difference |\n|---|---|---|---|")
    for engine, seconds in times.items():
        ratios = [other / own for own, other in zip(times[first], seconds, strict=True)]
        speedup = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})"
        difference = max(abs(own - other) for own, other in zip(results[first], results[engine], strict=True))
        print(f"| {engine} | {args.texts / statistics.median(seconds):.1f} | {speedup} | {difference:.1e} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=MODELS)
    parser.add_argument("--model")
    parser.add_argument(
        "--engines",
        nargs="+",
        default=["autodeploy", "torch"],
        help="autodeploy[:DTYPE], or a back end of sentence-transformers: torch, onnx or openvino, each [:BATCH_SIZE]",
    )
    parser.add_argument("--peer-packages", metavar="FOLDER")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        work(args.worker, args.task, args.model or MODELS[args.task], args.texts)
    else:
        compare(args)


if __name__ == "__main__":
    main()

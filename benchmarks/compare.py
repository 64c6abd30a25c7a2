"""Compares autodeploy with llama.cpp, ik_llama.cpp, OpenVINO GenAI and transformers on the workloads of peers.py.

See docs/reference/performance.md.

A shared machine's speed drifts by a third within minutes. So all engines stay loaded and take turns, and a ratio is
the median over rounds of autodeploy's rate to that of the round's fastest peer.
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from autodeploy import __version__

ROUNDS = {"decode": 5, "prefill": 9, "batch": 3, "long": 3}
FAR_BEHIND = 0.6  # A peer below this share of the fastest peer's rate in the first round is not timed again.

Rates = dict[str, float]  # Tokens per second, by the name of the figure.


def measure(worker: "subprocess.Popen[str]", workload: str) -> Rates:
    assert worker.stdin
    print(workload, file=worker.stdin, flush=True)
    return dict(json.loads(answer(worker, "tokens/s ")))


def answer(worker: "subprocess.Popen[str]", start: str) -> str:
    """The rest of the next line that starts so."""
    assert worker.stdout
    for line in worker.stdout:
        if line.startswith(start):
            return line.removeprefix(start).strip()
    sys.exit(f"This command failed; run it alone to see why: {worker.args}")


def summary(rounds: list[dict[str, float]]) -> dict[str, float]:
    """Each round holds a rate for each engine, with ours first."""
    ratios = [ours / max(peers) for ours, *peers in map(dict.values, rounds)]
    rates = {engine: round(statistics.median(x[engine] for x in rounds if engine in x), 1) for engine in rounds[0]}
    spread = {"ratio": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}
    return rates | {name: round(ratio, 2) for name, ratio in spread.items()}


def run_rounds(workers: dict[str, "subprocess.Popen[str]"], workload: str, count: int) -> list[dict[str, Rates]]:
    first = {name: measure(worker, workload) for name, worker in workers.items()}
    _, *peers = first.values()
    floors = {figure: FAR_BEHIND * max(peer[figure] for peer in peers) for figure in peers[0]}
    names = [x for x in workers if x == "autodeploy" or any(first[x][figure] >= floors[figure] for figure in floors)]
    return [first] + [{name: measure(workers[name], workload) for name in names} for _ in range(count - 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="give the peers files of the same precision")
    parser.add_argument("--peers-python", default=sys.executable, help="the Python that has the peers installed")
    parser.add_argument("--gguf", help="the model for llama.cpp")
    parser.add_argument("--ik", nargs=2, metavar=("GGUF", "PROGRAM"), help="ik_llama.cpp's model and batched-bench")
    parser.add_argument("--openvino", help="the model for OpenVINO")
    parser.add_argument("--transformers", metavar="DTYPE", help="also time transformers, in this type")
    parser.add_argument("--machine", help="a name for this machine, which each line of the results then has")
    parser.add_argument("--workloads", nargs="+", default=["decode", "prefill", "batch"], help="see peers.py")
    parser.add_argument("--rounds", type=int, help="of each workload")
    args = parser.parse_args()
    if (is_long := "long" in args.workloads) and len(args.workloads) > 1:
        parser.error("the long workload needs engines of another size, so give it a run of its own")
    weights = args.quantize or ("GGUF" if args.model.endswith(".gguf") else "16 bits")
    engines = {
        "autodeploy": (sys.executable, args.model, *([args.quantize] if args.quantize else [])),
        **({"llama.cpp": (args.peers_python, args.gguf)} if args.gguf else {}),
        **({"ik_llama.cpp": (sys.executable, *args.ik)} if args.ik else {}),
        **({"openvino": (args.peers_python, args.openvino)} if args.openvino else {}),
        **({"transformers": (sys.executable, args.model, args.transformers)} if args.transformers else {}),
    }
    if len(engines) == 1:
        parser.error("name a peer, with --gguf, --ik, --openvino or --transformers")
    with ExitStack() as stack:
        workers = {}
        for name, (python, *arguments) in engines.items():
            command = [python, str(Path(__file__).with_name("peers.py")), name, *arguments, *["--long"] * is_long]
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            )
            workers[name] = stack.enter_context(worker)
            if name == "autodeploy":
                mode = answer(worker, "mode ")
            measure(worker, "prefill=1x32x1")  # Waits until it has loaded.
        for workload in args.workloads:
            kind, _, sizes = workload.partition("=")
            rounds = run_rounds(workers, workload, args.rounds or ROUNDS[kind])
            for figure in rounds[0]["autodeploy"]:
                row = {"machine": args.machine, "version": __version__, "model": args.model, "mode": mode}
                row |= {"weights": weights, "workload": figure, "rounds": len(rounds)}
                if sizes:
                    row["sizes"] = sizes
                rates = [{name: figures[figure] for name, figures in each.items()} for each in rounds]
                print(json.dumps(row | summary(rates)), flush=True)


if __name__ == "__main__":
    main()

"""Compares autodeploy with llama.cpp and OpenVINO GenAI on the workloads of peers.py. See docs/performance.md.

A shared machine's speed drifts by a third within minutes. So all engines stay loaded and take turns, and a ratio is
the median over rounds of autodeploy's rate to that of the round's faster peer.
"""

import argparse
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

ROUNDS = {"decode": 7, "prefill": 21, "batch": 3}


def measure(worker: "subprocess.Popen[str]", workload: str) -> float:
    assert worker.stdin
    assert worker.stdout
    print(workload, file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith("tokens/s "):
            return float(line.split()[1])
    sys.exit(f"This command failed; run it alone to see why: {worker.args}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--peers-python", required=True, help="the Python that has the peers installed")
    parser.add_argument("--gguf", required=True, help="the model for llama.cpp")
    parser.add_argument("--openvino", required=True, help="the model for OpenVINO")
    parser.add_argument("--workloads", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    args = parser.parse_args()
    engines = {
        "autodeploy": (sys.executable, args.model),
        "llama.cpp": (args.peers_python, args.gguf),
        "openvino": (args.peers_python, args.openvino),
    }
    with ExitStack() as stack:
        workers = {}
        for name, (python, model) in engines.items():
            command = [python, str(Path(__file__).with_name("peers.py")), name, model]
            worker = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            )
            workers[name] = stack.enter_context(worker)
            measure(worker, "prefill")  # Waits until it has loaded.
        print(f"| workload | {' | '.join(workers)} | ratio | lowest, highest |\n|{'---|' * (len(workers) + 3)}")
        for workload in args.workloads:
            rounds = [[measure(worker, workload) for worker in workers.values()] for _ in range(ROUNDS[workload])]
            rates = " | ".join(f"{statistics.median(column):.1f}" for column in zip(*rounds, strict=True))
            ratios = [ours / max(peers) for ours, *peers in rounds]
            spread = f"{min(ratios):.2f}, {max(ratios):.2f}"
            print(f"| {workload} | {rates} | {statistics.median(ratios):.2f} | {spread} |", flush=True)


if __name__ == "__main__":
    main()

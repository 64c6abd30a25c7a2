"""Two ranks of one core each against one.

Usage: mpirun -n 2 python ranks.py [MODEL]. See docs/reference/performance.md.

All engines stay loaded and take turns. A ratio is the median over rounds, to one rank on one core in that round.
"""

import os
import statistics
import sys

from peers import WORKLOADS

from autodeploy import LLM
from autodeploy.cli.bench import seconds

ROUNDS = {"decode": 15, "prefill": 7, "batch": 1}
SHARED = {"device": "cpu", "mode": "graph", "max_batch_size": 32, "max_seq_len": 1024, "num_threads": 1}
ENGINES = {  # The transport, and the options.
    "1 rank, 1 core": ("", {"world_size": 1}),
    "1 rank, 2 cores": ("", {"world_size": 1, "num_threads": 2}),
    "2 ranks, shared memory": ("shared", {"world_size": 2}),
    "2 ranks, MPI": ("mpi", {"world_size": 2}),
    "2 replicas": ("", {"data_parallel_size": 2}),
}


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    engines = {}
    for name, (transport, options) in ENGINES.items():
        os.environ["AUTODEPLOY_CPU_TRANSPORT"] = transport
        engines[name] = LLM(model, **SHARED | options)
        seconds(engines[name], 2, 16, 4)
        print(f"{name}: {engines[name].report.mode} mode")
    print(f"| workload | {' | '.join(engines)} |\n|{'---|' * (len(engines) + 1)}")
    for workload, (requests, tokens_in, tokens_out) in WORKLOADS.items():
        rounds = [[seconds(llm, *WORKLOADS[workload]) for llm in engines.values()] for _ in range(ROUNDS[workload])]
        base, *others = zip(*rounds, strict=True)
        cells = [f"{requests * (tokens_in if tokens_out == 1 else tokens_out) / statistics.median(base):.1f} tokens/s"]
        for times in others:
            ratios = [theirs / ours for theirs, ours in zip(base, times, strict=True)]
            cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        print(f"| {workload} | {' | '.join(cells)} |", flush=True)
    held = [[rank.weight_bytes for rank in llm.report.ranks] for llm in engines.values()]
    print("Each rank's share of the weights of one:", ", ".join(f"{count / held[0][0]:.1%}" for count in held[2]))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The soak's load through Ray Serve, with a replica killed in each round. `make soak-ray` runs it in a namespace.

The oldest replica is spared, so that its memory can be watched from the first round to the last, with that of the
front and its mailbox.
"""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.scripts import soak
from tests.scripts.soak_requests import ADAPTERS, MAX_SEQ_LEN, mix
from tests.support import adapters, ray_cluster, server, tiny

REQUESTS = 100_000
ROUNDS = 20
GROWTH_MIB = 16  # Of each process. Ray keeps records of its latest calls.


def under_load(served, cluster, requests, clients, rounds):
    """Returns the replies, and the memory of the watched processes after each round."""
    watched = {"front": psutil.Process(served.job.process.pid), "replica": cluster.replicas()[0]}
    watched["mailbox"] = cluster.mailbox()
    memory = {name: [] for name in watched}
    replies = []
    began = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        for number in range(rounds):
            ray_cluster.wait_for_replicas(served, 2)
            (victim,) = set(cluster.replicas()) - {watched["replica"]}
            part = requests[number * len(requests) // rounds : (number + 1) * len(requests) // rounds]
            sending = pool.submit(soak.send_all, served, part, clients)
            server.wait_for(lambda: served.series("autodeploy_open_requests") >= clients // 4)
            time.sleep(1)
            victim.suspend()  # Requests then gather on it.
            time.sleep(1)
            victim.kill()
            replies += sending.result()
            soak.wait_until_idle(served)
            time.sleep(soak.REST_SECONDS)
            for name, process in watched.items():
                size = process.memory_info()
                memory[name].append((size.rss - size.shared) / 2**20)
            sizes = ", ".join(f"{name} {sizes[-1]:.1f} MiB" for name, sizes in memory.items())
            print(f"Round {number + 1} is done after {time.monotonic() - began:.0f} s: {sizes}.", flush=True)
    return replies, memory


def run(folder, count, clients, rounds, seed):
    """Returns what went wrong."""
    model = tiny.save(folder / "model")
    requests = mix(count, seed)
    problems = []
    flags = ["--cache-dir", folder / "cache", "--num_threads", 1]
    for number, name in enumerate(ADAPTERS):
        flags += ["--lora", f"{name}={adapters.save(folder / name, model, number, size=0.02, r=2 + 3 * number)}"]
    crowded = [f"--set={option}" for option in (f"max_seq_len={MAX_SEQ_LEN}", *soak.CROWDED)]
    own_flags = [*flags, *crowded, "--num_replicas", 2, "--log_level", "info"]
    with ray_cluster.running() as cluster, ray_cluster.serving(cluster, model, *own_flags) as served:
        replies, memory = under_load(served, cluster, requests, clients, rounds)
        num_moved = sum(ray_cluster.LOST in line for line in served.log)
    statuses = Counter(reply.status or "none" for reply in replies)
    print(f"{count} requests got {dict(statuses)}. {rounds} replicas were killed under {num_moved} of them.")
    if not num_moved:
        problems.append("No request was on a replica when it was killed.")
    for name, sizes in memory.items():
        warm = sizes[rounds * soak.WARM_UP_ROUNDS // soak.ROUNDS :]
        if max(warm) - warm[0] > GROWTH_MIB:
            problems.append(f"The memory of the {name} has grown by {max(warm) - warm[0]:.1f} MiB after the warm-up.")
    answered = [x.whole() for x, reply in zip(requests, replies, strict=True) if reply.status == x.status == 200]
    with soak.serving(model, flags, soak.ROOMY, problems) as served:
        problems += soak.check_replies(requests, replies, soak.send_all(served, answered, 1))
    print(f"{len(answered)} answers were compared with those that their requests get alone.")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=REQUESTS)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with TemporaryDirectory() as folder:
        problems = run(Path(folder), args.requests, args.clients, args.rounds, args.seed)
    print(*problems[:20], f"{len(problems)} problems.", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

"""What Ray Serve gains and costs. See docs/reference/performance.md.

Usage, from the repository's root: python -m tests.support.namespace python -m benchmarks.ray_replicas prefixes|cost
The first two start the tests' cluster. `limits`, which simulates the router of 1,000 replicas, needs no namespace.
"""

import random
import statistics
import sys
import time
import tracemalloc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS, TOKENS_IN, TOKENS_OUT = 32, 128, 128
REPLICAS, CHATS, CLIENTS, TURNS, DOCUMENT_TOKENS = 4, 48, 8, 4, 1000
ROUND_ROBIN = "ray.serve.experimental.round_robin_router:RoundRobinRouter"


def serve_config(args: dict[str, Any], **more: Any) -> dict[str, Any]:
    application = {"name": "benchmark", "import_path": "autodeploy.ray_serve:build_app", "args": args, **more}
    return {"http_options": {"host": "127.0.0.1", "port": 8000}, "applications": [application]}


def chat(served: Any, seed: int) -> list[dict[str, Any]]:
    """Asks some questions about a document of the chat's own. Returns the usage of each turn."""
    document = "".join(random.Random(seed).choices("abcdefgh ", k=DOCUMENT_TOKENS))  # A token is a byte.
    messages = [{"role": "system", "content": f"Answer from this document, in a few words. {document}"}]
    usages = []
    for turn in range(TURNS):
        messages.append({"role": "user", "content": f"What does part {turn} of it say?"})
        reply = served.post("/v1/chat/completions", messages=messages, max_tokens=32, ignore_eos=True, temperature=0)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        usages.append(reply["usage"])
    return usages


def prefixes(rounds: int = 3) -> None:
    """The share of the prompts' tokens that come from a cache. It does not depend on the model, so that is tiny."""
    from tests.support import ray_cluster, tiny

    with TemporaryDirectory() as name, ray_cluster.running(AD_CACHE_DIR=f"{name}/cache") as cluster:
        model = tiny.save(Path(name, "model"), max_position_embeddings=4096)
        args = {"model": str(model), "num_replicas": REPLICAS, "num_threads": 1}
        round_robin = [{"name": "Engine", "request_router_config": {"request_router_class": ROUND_ROBIN}}]
        for router, deployments in (("prefix and load", []), ("round robin", round_robin)):
            config = serve_config(args, deployments=deployments)
            with ray_cluster.serving_config(cluster, config, Path(name)) as served, ThreadPoolExecutor(CLIENTS) as pool:
                ray_cluster.wait_for_replicas(served, REPLICAS)
                shares = []
                for number in range(rounds):
                    chats = pool.map(partial(chat, served), range(number * CHATS, (number + 1) * CHATS))
                    usages = [usage for turns in chats for usage in turns]
                    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
                    shares.append(cached / sum(usage["prompt_tokens"] for usage in usages))
                print(f"{router}: {spread(shares)} of the prompts' tokens were cached.", flush=True)


def spread(shares: list[float]) -> str:
    return f"{statistics.median(shares):.1%} ({min(shares):.1%} to {max(shares):.1%})"


@contextmanager
def contestants(model: str) -> Iterator[tuple[dict[str, Any], Any]]:
    """Starts the plain server and both ways to run Ray, each with one engine on all cores. Also gives the cluster."""
    from tests.support import ray_cluster, server

    threads = len(psutil.Process().cpu_affinity())
    args = {"max_batch_size": REQUESTS, "max_seq_len": 512, "num_threads": threads}
    flags = [f"--{name}={value}" for name, value in args.items()]
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())
        cluster = stack.enter_context(ray_cluster.running(threads, AD_CACHE_DIR=f"{folder}/cache"))
        starts = {
            "plain": server.process(model, *flags, **cluster.variables),
            "config file": ray_cluster.serving_config(cluster, serve_config({"model": model, **args}), Path(folder)),
            "ray-serve": ray_cluster.serving(cluster, model, *flags),
        }
        servers = {name: stack.enter_context(start) for name, start in starts.items()}
        for served in servers.values():
            batch_seconds(served, 4)
        yield servers, cluster


def batch_seconds(served: Any, tokens_out: int) -> float:
    def stream(prompt: list[int]) -> None:
        fields = {"max_tokens": tokens_out, "temperature": 0, "ignore_eos": True, "stream_options": {}}
        usage = served.stream("/v1/completions", prompt=prompt, **fields)[-1]["usage"]
        assert usage["completion_tokens"] == tokens_out, usage

    prompts = [random.choices(range(100, 40000), k=TOKENS_IN) for _ in range(REQUESTS)]
    start = time.perf_counter()
    with ThreadPoolExecutor(REQUESTS) as pool:
        list(pool.map(stream, prompts))
    return time.perf_counter() - start


def cpu_seconds(pids: list[int]) -> float:
    """Of these processes and their descendants."""
    roots = [psutil.Process(pid) for pid in pids]
    processes = [process for root in roots for process in (root, *root.children(recursive=True))]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def compare(servers: dict[str, Any], cluster: Any, rounds: int) -> None:
    """Sends the batch to each server in turn. The idle cluster also runs in the plain server's turn."""
    seconds: dict[str, list[float]] = {name: [] for name in servers}
    nodes = [node.process.pid for node in cluster.nodes]
    front = [servers["ray-serve"].job.process.pid]
    idle_seconds = 0.0
    front_seconds = 0.0
    for number in range(rounds):
        for name in list(servers)[:: -1 if number % 2 else 1]:
            nodes_before = cpu_seconds(nodes)
            front_before = cpu_seconds(front)
            seconds[name].append(batch_seconds(servers[name], TOKENS_OUT))
            if name == "plain":
                idle_seconds += cpu_seconds(nodes) - nodes_before
            if name == "ray-serve":
                front_seconds += cpu_seconds(front) - front_before
    tokens = REQUESTS * TOKENS_OUT
    for name, times in seconds.items():
        ratios = [plain / own for plain, own in zip(seconds["plain"], times, strict=True)]
        print(f"{name}: {tokens / statistics.median(times):.0f} tokens/s, {spread(ratios)} of the plain server's.")
    print(f"The idle cluster takes {idle_seconds / sum(seconds['plain']):.2f} cores.")
    print(f"The front takes {front_seconds / rounds / tokens * 1e6:.0f} microseconds of CPU for each streamed token.")


def cost(model: str = MODEL, rounds: str = "5") -> None:
    with contestants(model) as (servers, cluster):
        compare(servers, cluster, int(rounds))


def limits() -> None:
    """Routes chats of 2,048 tokens, of which all share the first 512. The brackets hold the quartiles."""
    from autodeploy.executor.routing import Demand, ReplicaCosts

    rng = random.Random(0)

    def demand() -> Demand:
        return Demand(2048 + 256, [bytes([block]) for block in range(16)] + [rng.randbytes(16) for _ in range(48)])

    for count in (10, 100, 1000):
        costs = ReplicaCosts[int](block_size=32, num_blocks=14_000)
        replicas = list(range(count))
        tracemalloc.start()
        for replica in replicas * 4:
            costs.add(replica, demand())
        block_bytes = tracemalloc.get_traced_memory()[0] / (count * (16 + 4 * 48))
        tracemalloc.stop()
        times = []
        for request in [demand() for _ in range(200)]:
            start = time.process_time()
            costs.add(costs.cheapest(replicas, request), request)
            times.append(1e3 * (time.process_time() - start))
        low, middle, high = statistics.quantiles(times)
        print(
            f"{count} replicas: {middle:.2f} ms ({low:.2f} to {high:.2f}) a request, {block_bytes:.0f} bytes a block."
        )


if __name__ == "__main__":
    {"prefixes": prefixes, "cost": cost, "limits": limits}[sys.argv[1]](*sys.argv[2:])

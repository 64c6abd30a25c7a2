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
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS, TOKENS_IN, TOKENS_OUT = 32, 128, 128
BATCHES, IDLE_SECONDS = 2, 4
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
def on_ray(way: str, model: str, args: dict[str, Any], folder: Path) -> Iterator[tuple[Any, Any]]:
    """Starts a cluster of its own with one replica. Gives the server and the cluster."""
    from tests.support import ray_cluster

    variables = {"AD_CACHE_DIR": str(folder / "cache"), "RAY_SERVE_ENABLE_HA_PROXY": str(int(way == "HAProxy"))}
    with ray_cluster.running(args["num_threads"], is_crowded=False, **variables) as cluster:
        if way == "ray-serve":
            start = ray_cluster.serving(cluster, model, *flags_of(args))
        else:
            start = ray_cluster.serving_config(cluster, serve_config({"model": model, **args}), folder)
        with start as served:
            yield served, cluster


def flags_of(args: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in args.items()]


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


def warm_seconds(served: Any) -> float:
    """The mean time of some batches, after one that is not timed."""
    batch_seconds(served, TOKENS_OUT // 4)
    return statistics.mean(batch_seconds(served, TOKENS_OUT) for _ in range(BATCHES))


def idle_cores(cluster: Any) -> float:
    roots = [psutil.Process(node.process.pid) for node in cluster.nodes]
    processes = [process for root in roots for process in (root, *root.children(recursive=True))]
    before = sum(map(cpu_seconds, processes))
    time.sleep(IDLE_SECONDS)
    return (sum(map(cpu_seconds, processes)) - before) / IDLE_SECONDS


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def cost(model: str = MODEL, rounds: str = "3") -> None:
    """Each turn on Ray lies between two of the plain server, during which no process of Ray exists."""
    from tests.support import server

    args = {"max_batch_size": REQUESTS, "max_seq_len": 512, "num_threads": len(psutil.Process().cpu_affinity())}
    ratios: dict[str, list[float]] = {"ray-serve": [], "Serve's proxy": [], "HAProxy": []}
    with TemporaryDirectory() as name, server.process(model, *flags_of(args), AD_CACHE_DIR=f"{name}/cache") as plain:
        before = warm_seconds(plain)
        for way in list(ratios) * int(rounds):
            with on_ray(way, model, args, Path(name)) as (served, cluster):
                seconds = warm_seconds(served)
                idle = idle_cores(cluster)
            after = warm_seconds(plain)
            ratios[way].append((before + after) / 2 / seconds)
            speeds = [f"{REQUESTS * TOKENS_OUT / each:.0f}" for each in (before, seconds, after)]
            print(f"plain, {way}, plain: {', '.join(speeds)} tokens/s. Idle, Ray takes {idle:.2f} cores.", flush=True)
            before = after
    for way, shares in ratios.items():
        print(f"{way}: {spread(shares)} of the plain server's throughput.")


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

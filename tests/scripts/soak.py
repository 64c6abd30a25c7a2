"""Sends a mixed load to a real server whose KV cache is far too small for it, and says what went wrong.

A second server, with room to spare and no prefix cache, then gets each good request alone. Texts, logprobs and
embeddings must be the same to the last bit.
"""

import argparse
import http.client
import json
import os
import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import transformers

from tests.scripts.soak_requests import ADAPTERS, EMBEDDINGS, MAX_SEQ_LEN, RESPONSES, mix
from tests.support import adapters, server, tiny

CROWDED = ["kv_cache_config.max_tokens=1024", "max_batch_size=32", "max_num_tokens=96", "lora_config.max_loras=2"]
ROOMY = ["kv_cache_config.max_tokens=4096", "kv_cache_config.enable_block_reuse=false"]
REQUESTS = 12_000  # The cache of grammars is full after about 4,000, which the warm-up must cover.
ROUNDS = 10
WARM_UP_ROUNDS = 4
REST_SECONDS = 2.5  # The server returns freed memory to the system every two.
GROWTH_MIB = 4  # The most after the warm-up. It suits the tiny model, whose logits take little room.
PATIENCE_SECONDS = 600


@dataclass
class Reply:
    """What a client has got for one request."""

    status: int | None  # None if the client has not waited for it.
    answer: object = None


@dataclass
class Watch:
    """What the server has said of itself during the load."""

    memory: list[int] = field(default_factory=list)  # Of all its processes, at rest after each round.
    steps: list[dict] = field(default_factory=list)


def send(connection, request):
    """Sends one request, and returns its reply. A connection that was closed opens again by itself."""
    body = request.encoded()
    headers = {"Content-Type": "application/json", "Content-Length": len(body)}
    sent = body[:20] if request.leaves == "sending" else body + request.trailer
    connection.request("POST", request.path, sent, headers)
    if request.leaves in ("sending", "waiting"):
        time.sleep(random.Random(body).uniform(0, 1) ** 3)
        connection.close()
        return Reply(None)
    response = connection.getresponse()
    if response.status != 200:
        return Reply(response.status, response.read().decode())
    if request.leaves:
        first = json.loads(response.readline().removeprefix(b"data: "))
        response.close()
        connection.close()
        return Reply(200, _joined([first]))
    text = response.read().decode()
    if request.path == EMBEDDINGS:
        return Reply(200, json.loads(text)["data"])
    if request.path == RESPONSES:
        return Reply(200, [item["content"] for item in json.loads(text)["output"]])
    if request.body.get("stream"):
        return Reply(200, _joined(server.events(text.split("\n"))))
    return Reply(200, _joined([json.loads(text)]))


def _joined(chunks):
    """For each answer its text, its logprobs and its end, however a stream has cut them."""
    answers = defaultdict(lambda: ["", [], None])
    for chunk in chunks:
        for choice in chunk["choices"]:  # An error in a stream has none.
            answer = answers[choice["index"]]
            logprobs = choice.get("logprobs") or {}
            answer[0] += choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            answer[1] += logprobs.get("token_logprobs") or [x["logprob"] for x in logprobs.get("content") or ()]
            answer[2] = choice["finish_reason"]
    return dict(answers)


def send_all(served, requests, clients):
    replies = [None] * len(requests)
    numbers = iter(range(len(requests)))

    def client(_):
        address = served.url.removeprefix("http://")
        with closing(http.client.HTTPConnection(address, timeout=PATIENCE_SECONDS)) as connection:
            for number in numbers:
                try:
                    replies[number] = send(connection, requests[number])
                except Exception as error:
                    replies[number] = Reply(0, repr(error))
                    connection.close()

    with ThreadPoolExecutor(clients) as pool:
        try:
            list(pool.map(client, range(clients)))
        finally:
            list(numbers)  # After Ctrl-C, no client takes another.
    return replies


@contextmanager
def serving(model, flags, options, problems):
    """Runs a server. It adds to `problems` if the server logs anything, or does not end as it should."""
    settings = [word for option in (f"max_seq_len={MAX_SEQ_LEN}", *options) for word in ("--set", option)]
    with server.process(model, "--device", "cpu", *flags, *settings) as served:
        log = []
        reader = threading.Thread(target=log.extend, args=(served.job.process.stdout,), daemon=True)
        reader.start()
        yield served
        served.job.process.send_signal(signal.SIGTERM)
        reader.join(PATIENCE_SECONDS)
        status = served.job.status()
        if status or log:
            problems.append(f"The server ended with the status {status}, and logged:\n{''.join(log[:40])}")


def under_load(served, requests, clients):
    watch = Watch()
    replies = []
    done = threading.Event()

    def read_steps():
        while not done.wait(0.5):
            watch.steps += served.http.get("/metrics").json()

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read_steps)
        try:
            for number in range(ROUNDS):
                part = requests[number * len(requests) // ROUNDS : (number + 1) * len(requests) // ROUNDS]
                replies += send_all(served, part, clients)
                watch.memory.append(memory_at_rest(served))
        finally:
            done.set()
        reading.result()
    return replies, watch


def wait_until_idle(served):
    server.wait_for(lambda: served.series("autodeploy_open_requests") == 0)


def memory_at_rest(served):
    """Under load, one oversized request that is being refused would outweigh any leak."""
    wait_until_idle(served)
    time.sleep(REST_SECONDS)
    leader = psutil.Process(served.job.process.pid)
    sizes = [process.memory_info() for process in (leader, *leader.children(recursive=True))]
    return sum(size.rss - size.shared for size in sizes)  # Pages of files come and go with the system's needs.


def check_load(watch):
    """Yields a problem if the load never strained the server, since it would then prove nothing."""
    preempted = sum(step["inflightBatchingStats"]["numPausedRequests"] for step in watch.steps)
    reused = max(step["kvCacheStats"]["reusedBlocks"] for step in watch.steps)
    running, queued = (max(step[key] for step in watch.steps) for key in ("numActiveRequests", "numQueuedRequests"))
    print(f"Up to {running} answers ran and {queued} waited. {preempted} were preempted, and {reused} blocks reused.")
    if not (preempted and reused and queued and running > 1):
        yield "The load was too light to test preemption and the prefix cache."


def check_blocks(served):
    served.http.get("/health_generate").raise_for_status()  # Its last step tells of the pool.
    last = served.http.get("/metrics").json()[-1]
    held, total = (last["kvCacheStats"][key] for key in ("usedNumBlocks", "maxNumBlocks"))
    print(f"{total - held} of {total} blocks are free at the end.")
    if held or last["numActiveRequests"] or last["numQueuedRequests"]:
        yield f"Blocks are lost: {held} are held while no request is open. The last step: {last}"


def check_memory(watch, growth_mib):
    growth = max(watch.memory[WARM_UP_ROUNDS:]) - watch.memory[WARM_UP_ROUNDS - 1]
    print("Resident MiB after each round:", *(f"{size / 2**20:.1f}" for size in watch.memory))
    if growth > growth_mib * 2**20:
        yield f"Memory has grown by {growth / 2**20:.1f} MiB after the warm-up."


def check_replies(requests, replies, alone):
    """Yields each wrong status or answer. `alone` has the second server's replies to those answered, in order."""
    alone = iter(alone)
    for request, reply in zip(requests, replies, strict=True):
        if reply.status not in (None, request.status):
            yield f"Status {reply.status} in place of {request.status}: {reply.answer!s:.300} for {request!s:.600}"
        elif reply.status == 200:
            own = next(alone)
            if not _agrees(reply, own, request.leaves):
                yield f"Another answer than alone: {reply.answer!s:.300} and {own.answer!s:.300} for {request}"


def _agrees(reply, alone, is_cut):
    if not is_cut or alone.status != 200:
        return bool(reply.answer) and reply == alone
    return all(alone.answer[n][i][: len(x[i])] == x[i] for n, x in reply.answer.items() for i in (0, 1))


def soak(folder, model=None, count=REQUESTS, clients=64, seed=0, growth_mib=GROWTH_MIB, flags=(), crowded_flags=()):
    """Returns what went wrong."""
    model = model or tiny.save(folder / "model")
    requests = mix(count, seed)
    problems = []
    flags = ["--cache-dir", folder / "cache", *flags]
    for number, name in enumerate(ADAPTERS):
        flags += ["--lora", f"{name}={adapters.save(folder / name, model, number, size=0.02, r=2 + 3 * number)}"]
    with serving(model, [*flags, *crowded_flags], CROWDED, problems) as served:
        began = time.monotonic()
        replies, watch = under_load(served, requests, clients)
        statuses = Counter(reply.status or "none" for reply in replies)
        print(f"{count} requests from {clients} clients took {time.monotonic() - began:.0f} s: {dict(statuses)}.")
        problems += [*check_load(watch), *check_blocks(served), *check_memory(watch, growth_mib)]
    answered = [x.whole() for x, reply in zip(requests, replies, strict=True) if reply.status == x.status == 200]
    with serving(model, flags, ROOMY, problems) as served:
        problems += check_replies(requests, replies, send_all(served, answered, 1))
    print(f"{len(answered)} answers were compared with those that their requests get alone.")
    return problems


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both servers.", allow_abbrev=False)
    parser.add_argument("--model", help="default: a tiny Llama with random weights")
    parser.add_argument("--requests", type=int, default=REQUESTS)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--growth-mib", type=float, default=GROWTH_MIB, help="of memory, after the warm-up")
    args, flags = parser.parse_known_args()
    transformers.logging.disable_progress_bar()
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # The clients need the cores too.
    with TemporaryDirectory() as folder:
        problems = soak(Path(folder), args.model, args.requests, args.clients, args.seed, args.growth_mib, flags)
    print(*problems[:20], f"{len(problems)} problems.", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())

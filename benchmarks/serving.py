"""Throughput over HTTP against offline. Usage: python serving.py [MODEL] [ROUNDS]. See docs/reference/performance.md.

The workload is the batch of peers.py: 32 requests of 128 fresh random ids, 128 tokens out, greedy. One engine serves
both ways in turn, so that a change in the machine's speed hits both. The 32 clients stream from a process of their own
on the same cores, and parse every chunk.
"""

import asyncio
import json
import multiprocessing
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

from peers import WORKLOADS

REQUESTS, TOKENS_IN, TOKENS_OUT = WORKLOADS["batch"]


async def stream(port: int, prompt: list[int], count: int) -> int:
    """Returns the number of chunks."""
    fields = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {}}
    body = json.dumps({"prompt": prompt, **fields})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    chunks = [json.loads(line[6:]) async for line in reader if line.startswith(b"data: {")]
    writer.close()
    if not chunks or chunks[-1].get("usage", {}).get("completion_tokens") != count:
        raise RuntimeError(f"Asked for {count} tokens, and the stream ended with {chunks[-1:]}.")
    return len(chunks) - 1


def over_http(port: int, prompts: list[list[int]], count: int) -> tuple[float, int]:
    async def all_streams() -> tuple[float, int]:
        start = time.perf_counter()
        chunks = await asyncio.gather(*(stream(port, prompt, count) for prompt in prompts))
        return time.perf_counter() - start, sum(chunks)

    return asyncio.run(all_streams())


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rounds: str = "5") -> None:
    from autodeploy import LLM, SamplingParams  # Here, so that the clients' process does without.
    from autodeploy.serve.run import Server, bind
    from autodeploy.serve.settings import ServerSettings

    llm = LLM(model, mode="graph", max_batch_size=REQUESTS, max_seq_len=2 * TOKENS_IN + TOKENS_OUT)
    print(f"{model}, in {llm.report.mode} mode.\n")
    server = Server(llm, ServerSettings())
    sockets = bind("127.0.0.1", 0)
    (thread := threading.Thread(target=server.run, args=(sockets,), daemon=True)).start()
    clients = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def prompts(length: int) -> list[list[int]]:
        return [random.choices(range(100, min(40000, llm.report.vocab_size)), k=length) for _ in range(REQUESTS)]

    def offline(length: int, count: int) -> tuple[float, int]:
        batch = prompts(length)
        start = time.perf_counter()
        llm.generate(batch, SamplingParams(max_tokens=count, ignore_eos=True), use_tqdm=False)
        return time.perf_counter() - start, 0

    def served(length: int, count: int) -> tuple[float, int]:
        return clients.submit(over_http, sockets[0].getsockname()[1], prompts(length), count).result()

    offline(16, 4)
    while thread.is_alive() and not server.started:
        time.sleep(0.01)
    served(16, 4)
    ratios = []
    tokens = REQUESTS * TOKENS_OUT
    print("| offline, tokens/s | HTTP, tokens/s | ratio | tokens in a chunk |\n|---|---|---|---|")
    for number in range(int(rounds)):
        runs = {way: way(TOKENS_IN, TOKENS_OUT) for way in ((served, offline) if number % 2 else (offline, served))}
        (base, _), (seconds, chunks) = runs[offline], runs[served]
        ratios.append(ratio := base / seconds)
        print(f"| {tokens / base:.1f} | {tokens / seconds:.1f} | {ratio:.3f} | {tokens / chunks:.2f} |", flush=True)
    print(f"HTTP reaches {statistics.median(ratios):.1%} of offline ({min(ratios):.1%} to {max(ratios):.1%}).")
    clients.shutdown()
    server.should_exit = True
    thread.join()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The workloads of gpu.py. Every prompt is 128 fresh random tokens, so that no prefix cache helps."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy
import torch

TOKENS_IN = 128
Generate = Callable[[list[list[int]], int], object]  # It returns once the tokens are on the host.


def prompts(count: int) -> list[list[int]]:
    return [random.choices(range(256), k=TOKENS_IN) for _ in range(count)]


def seconds(generate: Generate, requests: int, tokens_out: int) -> float:
    batch = prompts(requests)
    start = time.perf_counter()
    generate(batch, tokens_out)
    return time.perf_counter() - start


def decode_ms(generate: Generate, tokens: int) -> list[float]:
    """The time for each token of one request after its first: the lowest, median and highest of three."""
    for count in (tokens + 1, tokens + 1, 1):
        seconds(generate, 1, count)
    return sorted(1000 * (seconds(generate, 1, tokens + 1) - seconds(generate, 1, 1)) / tokens for _ in range(3))


def tokens_per_s(generate: Generate, requests: int, tokens_out: int) -> float:
    """All requests are sent at once. Output tokens over the whole time."""
    seconds(generate, requests, 2)
    return requests * tokens_out / seconds(generate, requests, tokens_out)


def arrivals(stream: Callable[[list[int]], Any], requests: int, per_second: float) -> dict[str, Any]:
    """Requests arrive as a Poisson process. TTFT counts from when each was due, so a late client hides no delay."""
    generator = random.Random(0)
    due = list(accumulate(generator.expovariate(per_second) for _ in range(requests)))

    async def client(start: float, prompt: list[int]) -> list[float]:
        await asyncio.sleep(start - time.perf_counter())
        times = [start]
        async for result in stream(prompt):
            times += [time.perf_counter()] * (result.outputs[0].length + 1 - len(times))
        return times

    async def clients() -> list[list[float]]:
        batch = prompts(requests)
        began = time.perf_counter()
        return await asyncio.gather(*(client(began + at, prompt) for at, prompt in zip(due, batch, strict=True)))

    answers = asyncio.run(clients())
    elapsed = max(times[-1] for times in answers) - answers[0][0]
    return {
        "requests_per_s": per_second,
        "tokens_per_s": sum(len(times) - 1 for times in answers) / elapsed,
        "ttft_ms": _spread_ms([times[1] - times[0] for times in answers]),
        "inter_token_ms": _spread_ms([after - before for times in answers for before, after in pairwise(times[1:])]),
    }


def _spread_ms(times: list[float]) -> dict[str, float]:
    median, p99 = numpy.percentile(times, [50, 99]).tolist()
    return {"mean": 1000 * statistics.fmean(times), "median": 1000 * median, "p99": 1000 * p99}


def profile(generate: Generate, requests: int, tokens_out: int) -> dict[str, Any]:
    """Milliseconds. Where the kernels' total is well below the wall time, the host is the limit."""
    with torch.profiler.profile(activities=torch.profiler.supported_activities()) as profiler:
        wall = seconds(generate, requests, tokens_out)
    events = [event for event in profiler.key_averages() if event.device_type == torch.autograd.DeviceType.CUDA]
    times = sorted(((event.self_device_time_total / 1000, event.key[:80]) for event in events), reverse=True)
    return {"wall": 1000 * wall, "kernels": sum(elapsed for elapsed, _ in times), "largest": times[:12]}

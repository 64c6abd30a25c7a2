"""What routers and dashboards read: the Prometheus page and KV-cache events."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from autodeploy import LLM
from tests.support import server, tiny


def scrape(served):
    return {sample.name + sample.labels.get("http_code", ""): sample.value for sample in served.samples()}


def test_the_gauges_are_current_in_the_middle_of_a_step_and_the_counters_match_the_usage(checkpoint):
    options = {"max_batch_size": 2, "kv_cache_config": {"max_tokens": 128}, "enable_iter_perf_stats": False}
    options["speculative_config"] = {"decoding_type": "NGram", "max_draft_len": 2}
    request = {"prompt": tiny.prompts(40)[0], "max_tokens": 80, "ignore_eos": True, "temperature": 0}
    has_begun, release = threading.Event(), threading.Event()
    with LLM(checkpoint, **options) as llm, server.thread(llm) as served, ThreadPoolExecutor(4) as threads:
        try:
            with server.steered(llm, lambda: lambda *_: has_begun.set() or (release.wait() and None)):
                replies = [threads.submit(served.post, "/v1/completions", **request)]
                has_begun.wait()
            replies += [threads.submit(served.post, "/v1/completions", **request) for _ in range(3)]
            server.wait_for(lambda: scrape(served)["trtllm_num_requests_waiting"] == 3)
            busy = scrape(served)
        finally:
            release.set()
        usages = [reply.result()["usage"] for reply in replies]
        served.post("/v1/completions", 400, prompt="a", n=0)
        served.post("/v1/nothing", 404)
        idle = scrape(served)
    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_utilization"]
    gauges += ["kv_cache_max_blocks", "kv_cache_tokens_per_block"]
    assert [busy[f"trtllm_{name}"] for name in gauges] == [1, 3, 0.5, 4, 32]
    assert [idle[f"trtllm_{name}"] for name in gauges] == [0, 0, 0, 4, 32]
    assert (idle["trtllm_prompt_tokens_total"], idle["trtllm_generation_tokens_total"]) == (160, 320)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert idle["trtllm_prompt_cached_tokens_total"] == cached > 0
    assert idle["autodeploy_preemptions_total"] > 0
    assert 0 < idle["trtllm_spec_decode_num_accepted_tokens_total"] <= idle["trtllm_spec_decode_num_draft_tokens_total"]
    assert (idle["trtllm_request_error_total400"], idle["trtllm_request_error_total404"]) == (1, 1)
    assert idle["process_resident_memory_bytes"] > 0


@pytest.mark.heavy
def test_the_counters_of_replicas_are_summed(checkpoint):
    with LLM(checkpoint, data_parallel_size=2, kv_cache_config={"max_tokens": 128}) as llm:
        counters = llm.get_counters()
    assert (counters.num_blocks, counters.block_size, counters.num_running) == (8, 32, 0)

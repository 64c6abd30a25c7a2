"""KV-cache events, the cap on the cache in bytes, and priorities, through the public API."""

import pytest

from autodeploy import LLM, LlmArgs, OptionError, RequestError, SamplingParams
from tests.support import server, tiny

zmq = pytest.importorskip("zmq")
msgpack = pytest.importorskip("msgpack")


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ev")
    endpoints = {"endpoint": f"ipc://{folder}/live", "replay_endpoint": f"ipc://{folder}/replay"}
    return {"enable_kv_cache_events": True, "topic": "kv@here", **endpoints}


@pytest.fixture(scope="module")
def small(checkpoint, llm, events):
    """An LLM whose cache has the bytes for four and a half blocks."""
    block_bytes = 32 * llm.report.memory["kv_cache"] // llm.report.kv_cache_tokens
    options = {"kv_cache_config": {"max_gpu_total_bytes": block_bytes * 9 // 2}, "scheduling_policy": "priority"}
    options["disable_overlap_scheduler"] = llm.args.disable_overlap_scheduler
    with LLM(checkpoint, kv_events_config=events, max_batch_size=1, **options) as small:
        assert small.report.kv_cache_tokens == 4 * 32
        yield small


def replayed(context, events, first):
    with context.socket(zmq.DEALER) as socket:
        socket.connect(events["replay_endpoint"])
        socket.send_multipart([b"", first.to_bytes(8)])
        while (frames := socket.recv_multipart()[1:])[1] != b"\xff" * 8:
            yield frames


def prefixes_in(messages):
    """Follows the events as a router does, and returns the tokens up to the end of each block that is left."""
    blocks = {}
    for _, _, payload in messages:
        _, batch, _ = msgpack.unpackb(payload)
        for event in batch:
            if event["type"] == "BlockStored":
                tokens = blocks[event["parent_block_hash"]] if event["parent_block_hash"] else ()
                for number, block_hash in enumerate(event["block_hashes"], 1):
                    blocks[block_hash] = (*tokens, *event["token_ids"][: number * event["block_size"]])
            elif event["type"] == "BlockRemoved":
                for block_hash in event["block_hashes"]:
                    del blocks[block_hash]
    return set(blocks.values())


def test_a_subscriber_knows_how_much_of_each_prompt_is_cached(small, events):
    prompts = tiny.prompts(70, 70, 40)
    prompts.append(prompts[0][:32] + prompts[1][:38])
    params = SamplingParams(max_tokens=1)
    with zmq.Context() as context:
        context.setsockopt(zmq.RCVTIMEO, 60_000)
        with context.socket(zmq.SUB) as socket:
            socket.subscribe("kv@")
            socket.connect(events["endpoint"])
            found = set()
            for index in (0, 3, 0, 1, 0, 2, 3, 1, 1, 2, 0):
                known = prefixes_in(replayed(context, events, 0))
                expected = 32 * sum(tuple(prompts[index][:stop]) in known for stop in (32, 64))
                assert small.generate(prompts[index], params, use_tqdm=False).cached_tokens == expected
                found.add(expected)
            assert found == {0, 32, 64}
            live = socket.recv_multipart()
            assert next(iter(list(replayed(context, events, int.from_bytes(live[1]))))) == live
        small.generate(prompts[1], params, use_tqdm=False, cache_salt="private")
        assert tuple(prompts[1][:32]) not in prefixes_in(replayed(context, events, 0))
        small.generate(prompts[1], params, use_tqdm=False)
        small.reset_prefix_cache()
        assert not prefixes_in(replayed(context, events, 0))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kv_events_config": {"enable_kv_cache_events": True}}, "needs an endpoint"),
        ({"kv_events_config": {"endpoint": "ipc://a"}}, "does nothing without"),
        ({"kv_events_config": {"enable_kv_cache_events": True, "endpoint": "ipc://a"}, "data_parallel_size": 2}, "one"),
    ],
)
def test_events_that_cannot_be_published_are_refused(options, reason):
    with pytest.raises(OptionError, match=reason):
        LlmArgs(model="m", **options)


def test_requests_run_by_their_priority_where_that_is_the_policy(small, llm):
    order = []
    params = [
        SamplingParams(max_tokens=1, priority=priority, logits_processor=lambda *_, mark=priority: order.append(mark))
        for priority in (3, None, -2, 1)
    ]
    small.generate(["a"] * 4, params, use_tqdm=False)
    assert order == [-2, None, 1, 3]
    with pytest.raises(RequestError, match="scheduling_policy"):
        llm.generate("a", params[0])
    for model, status in ((small, 400), (llm, 200)):
        with server.thread(model) as served:
            served.post("/v1/completions", prompt="a", max_tokens=1, priority=-5)
            served.post("/v1/completions", status, prompt="a", max_tokens=1, priority=0.5)

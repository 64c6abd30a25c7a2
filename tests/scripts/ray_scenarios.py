"""What the tests of Ray run as drivers of their cluster: python -m tests.scripts.ray_scenarios FUNCTION CHECKPOINT"""

import os
import signal
import sys

import pyarrow
import pytest
import ray

from autodeploy import LLM, SamplingParams, ray_data
from autodeploy.errors import RankError
from tests.support import server, tiny


def _reserved_nodes():
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    return {node for group in groups for node in group["bundles_to_node_id"].values()}


def ranks(checkpoint):
    """Three ranks besides this process do not fit on one node."""
    with LLM(checkpoint, world_size=4, orchestrator_type="ray", num_threads=1) as llm:
        assert len(_reserved_nodes()) == 2
        assert "shared" in llm.report.transport
        result = tiny.generate(llm, tiny.prompts(40)[0], max_tokens=8, logprobs=0)
        tiny.assert_follows(tiny.reference(checkpoint), result, 1e-3)
        os.kill(llm.report.ranks[2].pid, signal.SIGKILL)
        assert "Rank 2" in str(server.wait_for(lambda: llm.failure))
    server.wait_for(lambda: not _reserved_nodes())
    with pytest.raises(RankError, match="no room for 2 ranks"):
        LLM(checkpoint, world_size=2, orchestrator_type="ray", num_threads=3, rank_timeout=2)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


class _Watched(ray_data.Generate):
    """Adds to each row how many batches were in the engine when its own came."""

    num_open = 0

    async def __call__(self, batch):
        others = pyarrow.array([self.num_open] * len(batch))
        self.num_open += 1
        batch = await super().__call__(batch)
        self.num_open -= 1
        return batch.append_column("others", others)


def data(checkpoint):
    rows = [{"id": number, "prompt": f"Row {number}", "sampling_params": {"seed": number}} for number in range(600)]
    errors = {3: "exactly one of the columns", 200: "max_seq_len=256", 599: "temperature"}
    rows[3]["prompt"] = None
    rows[200]["prompt"] = "long" * 100
    rows[599]["sampling_params"] = {"temperature": -1.0}
    fields = {"max_tokens": 48, "temperature": 1}
    options = {"max_seq_len": 256, "max_batch_size": 256, "num_threads": 1}
    ray.init(address="auto")
    ray_data.Generate = _Watched
    dataset = ray.data.from_items(rows, override_num_blocks=5)
    answered = sorted(ray_data.generate(dataset, checkpoint, fields, **options).take_all(), key=lambda row: row["id"])
    assert [row["id"] for row in answered] == list(range(600))
    assert {row["id"] for row in answered if row["error"]} == errors.keys()
    for number, text in errors.items():
        assert text in answered[number]["error"]
    good = [row for row in answered if not row["error"]]
    with LLM(checkpoint, **options) as llm:
        params = [SamplingParams(**fields, seed=row["id"]) for row in good]
        expected = llm.generate([row["prompt"] for row in good], params, use_tqdm=False)
    assert [row["generated_text"] for row in good] == [result.outputs[0].text for result in expected]
    assert any(row["others"] for row in answered)


class _Leader:
    """An actor with an LLM, which Ray may end at any time."""

    def start(self, checkpoint):
        self.llm = LLM(checkpoint, world_size=2, orchestrator_type="ray", num_threads=1)
        return ray.get_runtime_context().get_node_id()


def ranks_of_an_actor(checkpoint):
    ray.init(address="auto")
    leader = ray.remote(_Leader).options(num_cpus=1).remote()
    node = ray.get(leader.start.remote(checkpoint))
    assert _reserved_nodes() == {node}  # The other node has more room.
    ray.kill(leader)
    server.wait_for(lambda: not _reserved_nodes())


def data_on_ranks(checkpoint):
    prompts = [f"Row {number}" for number in range(20)]
    options = {"max_seq_len": 256, "num_threads": 1, "world_size": 2}
    ray.init(address="auto")
    dataset = ray.data.from_items([{"prompt": prompt} for prompt in prompts])
    answered = ray_data.generate(dataset, checkpoint, {"max_tokens": 8}, num_replicas=2, **options).take_all()
    with LLM(checkpoint, **options) as llm:
        expected = llm.generate(prompts, SamplingParams(max_tokens=8), use_tqdm=False)
    assert {row["prompt"]: row["generated_text"] for row in answered} == {x.prompt: x.outputs[0].text for x in expected}
    server.wait_for(lambda: not _reserved_nodes())  # The next stage may need their room.


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("The scenario has passed.")

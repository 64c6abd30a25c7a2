"""How start-up sizes the KV cache and the batch from the memory and cores that it finds."""

import os
from types import SimpleNamespace

import psutil
import pytest

from autodeploy import LLM, DeploymentError
from autodeploy.utils import resources
from tests.support import tiny, zoo_models
from tests.support.gpu.emulated_gpu import EmulatedGpu, emulation

MIB = 2**20
CONTAINERS = {
    "version 2": {
        "proc/self/cgroup": "0::/pod/box",
        "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/box/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "150000 100000",
        "sys/fs/cgroup/pod/memory.max": 100 * MIB,
        "sys/fs/cgroup/pod/memory.current": 70 * MIB,
        "sys/fs/cgroup/pod/memory.stat": f"anon 1\ninactive_file {20 * MIB}",
    },
    "version 1": {
        "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100000,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 100 * MIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 70 * MIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {20 * MIB}",
    },
}


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


@pytest.fixture
def _eight_cpus(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


@pytest.mark.usefixtures("_eight_cpus")
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_containers_limits_count(name, tmp_path):
    assert resources.usable_threads(tmp_path) == 8
    write_files(tmp_path, CONTAINERS[name])
    assert (resources.usable_threads(tmp_path), resources.available_memory(tmp_path)) == (1, 50 * MIB)
    assert resources.total_memory(tmp_path) == 100 * MIB


@pytest.mark.usefixtures("_eight_cpus")
def test_a_core_with_two_hardware_threads_counts_once(tmp_path):
    write_files(
        tmp_path,
        {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)},
    )
    assert resources.usable_threads(tmp_path) == 4


def test_a_model_that_is_too_big_is_rejected_before_it_is_loaded(checkpoint):
    with pytest.raises(DeploymentError, match=r"need [\d,.]+ GiB, and [\d,.]+ .iB of memory is available. Use dtype="):
        LLM(checkpoint, skip_loading_weights=True, model_kwargs={"hidden_size": 6 * 2**17, "head_dim": 2**17})


def test_the_kv_cache_is_sized_from_the_memory_that_is_left(checkpoint, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 3 * MIB)
    with LLM(checkpoint, kv_cache_config={"free_gpu_memory_fraction": 0.25}) as llm:
        assert 0.6 * MIB < llm.report.memory["kv_cache"] < 0.75 * MIB


def test_on_a_cpu_gpu_memory_utilization_is_a_bound_on_the_total_memory(checkpoint, monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 12 * MIB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=500 * MIB))
    with LLM(checkpoint, gpu_memory_utilization=0.25, kv_cache_config={"free_gpu_memory_fraction": 1}) as llm:
        assert sum(llm.report.memory.values()) == pytest.approx(3 * MIB, rel=0.02)  # Weights are planned unpadded.


def test_on_a_gpu_the_cache_fills_the_share_of_the_total_memory(checkpoint, monkeypatch):
    def loaded(share, **options):
        with LLM(checkpoint, device="cuda", gpu_memory_utilization=share, **options) as llm:
            return sum(llm.report.memory.values())

    monkeypatch.setattr(EmulatedGpu, "total_memory", lambda _: 16 * MIB)
    monkeypatch.setattr(EmulatedGpu, "free_memory", lambda _: 12 * MIB)  # Another program has the rest.
    monkeypatch.setattr(EmulatedGpu, "peak_memory", lambda *_: 0)
    with emulation():
        assert 3.8 * MIB < loaded(0.25, max_num_tokens=24, compile_backend="torch-simple") <= 4 * MIB
        with pytest.raises(DeploymentError, match=r"utilization=0.9 asks for 14.4 MiB of .*, and 12.0 MiB is free"):
            loaded(0.9)


def test_kv_memory_is_committed_as_it_is_used(tmp_path):
    process = psutil.Process()
    tiny.save(tmp_path, head_dim=512, num_attention_heads=4, num_key_value_heads=4)
    before = process.memory_info().rss
    with LLM(tmp_path, max_batch_size=128) as llm:
        assert llm.report.memory["kv_cache"] > 1000 * MIB
        tiny.generate(llm, tiny.prompts(300, seed=1), max_tokens=1)
        started = process.memory_info().rss
        assert started - before < 250 * MIB
        tiny.generate(llm, tiny.prompts(*[320] * 10), max_tokens=1)  # 100 MiB of keys and values.
        assert 80 * MIB < process.memory_info().rss - started < 130 * MIB


def test_step_buffers_that_cannot_fit_name_the_setting(checkpoint):
    with pytest.raises(DeploymentError, match="Lower max_num_tokens"):
        LLM(checkpoint, max_num_tokens=10**15)


@zoo_models.needs_state_functions
def test_recurrent_states_count_and_lower_the_default_batch_size(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "available_memory", lambda: 4 * MIB)
    tiny.save(tmp_path, "mamba", num_hidden_layers=1, state_size=125)
    state = 4 * 100 * (125 + 3)  # Bytes, channels, and the scan's and the convolution's entries.
    with LLM(tmp_path, mode="graph") as llm:
        results = tiny.generate(llm, tiny.prompts(*[5] * 20), max_tokens=3, logprobs=1)
    assert 8 < llm.args.max_batch_size <= MIB // state
    assert (llm.args.max_batch_size + 4) * state <= llm.report.memory["states"] <= 1.5 * MIB
    assert llm.report.prefix_reuse
    tiny.assert_follows(tiny.reference(tmp_path), results[-1], 1e-3)
    with pytest.raises(DeploymentError, match=r"max_batch_size=40 needs a recurrent state .* Lower max_batch_size"):
        LLM(tmp_path, max_batch_size=40)


@zoo_models.needs_state_functions
def test_without_room_for_more_states_nothing_is_reused_or_drafted(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(resources, "available_memory", lambda: 2 * MIB)
    tiny.save(tmp_path, "mamba", num_hidden_layers=1, state_size=125)
    with LLM(tmp_path, mode="graph", max_batch_size=12, auto_speculation=True) as llm:
        tiny.assert_follows(tiny.reference(tmp_path), tiny.generate(llm, [1] * 50, max_tokens=3, logprobs=1), 1e-3)
    assert llm.report.memory["states"] == 12 * 4 * 100 * (125 + 3)
    assert (llm.report.prefix_reuse, llm.args.kv_cache_config.enable_block_reuse) == (False, False)
    assert llm.report.speculation is None
    assert "no memory is left to cache recurrent states. Lower max_batch_size" in caplog.text
    with pytest.raises(DeploymentError, match=r"speculative_config needs further recurrent states.* Lower max_batch"):
        LLM(tmp_path, max_batch_size=12, speculative_config={"decoding_type": "NGram"})

"""Real jobs under mpirun and torchrun."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid

import pytest

from autodeploy import LLM
from tests.support import tiny, tiny_vision
from tests.support.jobs import launcher, passes, running, scenario, succeeds
from tests.support.paths import EXAMPLES

heavy = pytest.mark.heavy


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("experts"), "mixtral", num_local_experts=5)


@pytest.mark.parametrize("name", ["mpich", pytest.param("openmpi", marks=heavy)])
def test_the_other_ranks_serve_every_llm_of_rank_0_in_turn_and_at_once(name, checkpoint, experts):
    passes(launcher(name, 2), "many", checkpoint, experts)


@heavy
@pytest.mark.parametrize("transport", ["shared memory", "gloo"])
def test_torchrun(checkpoint, transport):
    passes(launcher("torchrun", 2), "one", checkpoint, transport, AUTODEPLOY_CPU_TRANSPORT=transport.split()[0])


@heavy
def test_replicas_of_two_ranks_and_then_a_demo_on_three_of_the_four(checkpoint):
    assert "leaves 1 of the job's 4 ranks idle" in passes(launcher("mpich", 4), "replicas", checkpoint)


@heavy
@pytest.mark.parametrize(
    ("model", "sizes"), [("SmolLM2-135M-Instruct", [2, 3, 4]), ("SmolVLM-256M-Instruct", [2])], ids=["text", "vision"]
)
def test_real_weights_give_the_tokens_of_one_rank_from_a_share_of_the_bytes(model, sizes):
    print(passes(launcher("mpich", max(sizes)), "like_one_rank", f"HuggingFaceTB/{model}", *sizes))


@heavy
def test_tiny_experts_and_images_give_the_tokens_of_one_rank(experts, tmp_path):
    tiny_vision.save(tmp_path, "idefics3")
    for folder in (experts, tmp_path):
        print(passes(launcher("mpich", 2), "like_one_rank", folder, 2))


@heavy
def test_one_rank_of_a_launcher_may_start_its_own(checkpoint):
    passes(launcher("mpich", 1), "like_one_rank", checkpoint, 3)


@heavy
def test_the_multi_gpu_example(checkpoint):
    output = succeeds(*launcher("mpich", 2), EXAMPLES / "multi_gpu.py", checkpoint)
    assert (output.count("joined by shared memory"), output.count("'Water boils at' -> ")) == (1, 1)


@heavy
def test_the_command_line_reads_and_writes_on_rank_0_alone(checkpoint, tmp_path):
    command = [*launcher("mpich", 2), "-m", "autodeploy"]
    with running(*command, "generate", checkpoint, "-i", "-", "-o", tmp_path / "out", "--max-tokens", 5) as job:
        assert job.status(text="one\ntwo\n") == 0, job.output
    texts = [json.loads(line)["text"] for line in (tmp_path / "out").read_text().splitlines()]
    with LLM(checkpoint) as llm:
        assert texts == [r.outputs[0].text for r in tiny.generate(llm, ["one", "two"], max_tokens=5, ignore_eos=False)]
    with running(*command, "generate", checkpoint, "-i", tmp_path / "absent") as job:
        assert (job.status(), job.output.count("autodeploy: error")) == (1, 1), job.output


@heavy
@pytest.mark.parametrize("name", ["mpich", "openmpi", "torchrun"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_job(checkpoint, name, victim):
    with running(*launcher(name, 2), *scenario("serve", checkpoint, "" if name == "torchrun" else "mpi")) as job:
        os.kill(int(job.line("Ranks:").split()[victim]), signal.SIGKILL)
        assert job.status(seconds=10) != 0


@heavy
def test_a_frozen_rank_ends_the_job_though_rank_0_waits_inside_mpi(checkpoint):
    with running(*launcher("mpich", 2), *scenario("serve", checkpoint, "mpi", 15)) as job:
        os.kill(int(job.line("Ranks:").split()[1]), signal.SIGSTOP)
        assert job.status(seconds=40) != 0
        assert "Timed out after 15 s of waiting for rank 1" in job.output


@heavy
@pytest.mark.parametrize(
    ("method", "fault", "seconds", "message"),
    [
        ("load", "die", 10, ""),
        ("load", "hang", 45, "waiting for rank 1"),
        ("forward", "raise", 10, "Rank 1 failed (ZeroDivisionError"),
        ("forward", "hang", 45, "waiting for rank 1"),
    ],
)
def test_a_fault_at_the_start_ends_the_job(checkpoint, method, fault, seconds, message):
    with running(*launcher("mpich", 2), *scenario("fault_in", checkpoint, method, fault)) as job:
        job.line("Fault.")
        assert job.status(seconds) != 0
        assert message in job.output


@heavy
def test_the_job_has_the_exit_status_of_the_script(checkpoint):
    with running(*launcher("mpich", 2), *scenario("raises", checkpoint)) as job:
        assert job.status() == 3


@heavy
def test_replicas_with_other_weights_are_refused_and_one_that_hangs_times_out(checkpoint, tmp_path):
    tiny.save(tmp_path, rms_norm_eps=0.1)
    with running(*launcher("mpich", 2), *scenario("bad_replicas", checkpoint, tmp_path)) as job:
        assert job.status(seconds=240) != 0
        assert "RequestError: Timed out after 10 s of waiting for rank 1" in job.output


@heavy
@pytest.mark.parametrize("rank", [0, 1], ids=["rank 0 ends early", "rank 1 is late"])
def test_a_rank_that_never_comes_times_out(rank):
    with running(*launcher("mpich", 2), *scenario("absent", rank)) as job:
        assert job.status(seconds=120) != 0
        assert "Not every rank of mpirun has called LLM" in job.output


@pytest.fixture
def hosts(tmp_path):
    """Two network namespaces with a cable between them, and a stand-in for ssh that enters the one it is given."""
    names = {f"10.77.0.{number}": f"ad-{uuid.uuid4().hex[:8]}" for number in (1, 2)}
    first, second = names.values()
    commands = [f"netns add {name}" for name in names.values()]
    commands.append(f"-n {first} link add cable type veth peer name cable netns {second}")
    for address, name in names.items():
        commands += [f"-n {name} {rest}" for rest in (f"addr add {address}/24 dev cable", "link set cable up")]
        commands.append(f"-n {name} link set lo up")
    if shutil.which("ip") is None:
        pytest.skip("Network namespaces need iproute2.")
    try:
        for command in commands:
            if (done := subprocess.run(["ip", *command.split()], capture_output=True, text=True)).returncode:
                pytest.skip(f"Network namespaces cannot be made here: {done.stderr.strip()}")
        (ssh := tmp_path / "ssh").write_text(
            f"#!{sys.executable}\nimport os, sys\nhost, *words = [w for w in sys.argv[1:] if w != '-x']\n"
            f"os.execvp('ip', ['ip', 'netns', 'exec', {names}[host], 'sh', '-c', ' '.join(words)])\n"
        )
        ssh.chmod(0o755)
        yield names, ssh
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@heavy
def test_two_hosts(checkpoint, hosts):
    names, ssh = hosts
    inside = ["ip", "netns", "exec", next(iter(names.values()))]
    mpirun, *rest = launcher("mpich", 2)
    options = ["-launcher", "ssh", "-launcher-exec", ssh, "-iface", "cable", "-hosts", ",".join(names)]
    passes([*inside, mpirun, *options, *rest], "two_hosts", checkpoint, UCX_TLS="tcp,self")
    sent = subprocess.check_output([*inside, "cat", "/sys/class/net/cable/statistics/tx_bytes"])
    assert int(sent) > 10 * 80 * 72 * 4  # The all-reduces of the prompts' tokens, by MPI and by gloo.

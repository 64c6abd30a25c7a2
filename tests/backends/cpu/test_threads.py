"""How many threads the kernels use, and which Arm builds a CPU gets."""

import shutil
import subprocess
from collections import Counter
from functools import partial

import pytest

from autodeploy.backends.cpu import build, native_step, program
from autodeploy.backends.cpu.library import usable_libraries
from autodeploy.backends.cpu.thread_count import WINDOW_SECONDS, ThreadCount
from tests.support import emulated_neon
from tests.support.op_cases import run
from tests.support.quantized_cases import Named, mlp


def simulate(most, busy_cores, windows, count=None):
    """Returns the counts over so many windows. Threads beyond the free cores hardly run, and the others wait."""
    policy = count or ThreadCount(most)
    counts = [policy.update(1e-9, 1e-9 * most, 0)]
    for _ in range(windows):
        running = min(counts[-1], most - busy_cores)
        waiting = 0.7 * running if running < counts[-1] else 0
        counts.append(policy.update(WINDOW_SECONDS, running * WINDOW_SECONDS, waiting * WINDOW_SECONDS))
    return counts[1:]


@pytest.mark.parametrize(("most", "busy_cores"), [(2, 1), (32, 1), (32, 20)])
def test_threads_leave_busy_cores_and_come_back(most, busy_cores):
    policy = ThreadCount(most)
    counts = Counter(simulate(most, busy_cores, 1000, policy))
    assert counts.keys() == {most, most - busy_cores}
    assert counts[most] < 20
    assert simulate(most, 0, 100, policy)[-10:] == [most] * 10


def test_threads_stay_while_fewer_would_do_less():
    assert set(simulate(8, 0, 100)) == {8}
    assert ThreadCount(2).update(1, 1.6, 0.3) == 2  # A server's own thread takes part of a core.
    assert ThreadCount(128).update(1, 127.9, 100) == 128  # They wait, but no core is busy.
    assert ThreadCount(1).update(1, 0.2, 0) == 1


def test_the_kernels_count_their_time_and_any_number_of_threads_gives_the_same_bits(monkeypatch):
    case = Named(kind="int4", group=32)
    output = mlp(case)
    native = partial(program.CpuProgram, library=usable_libraries()["baseline"])
    expected = run(case.program(native, output, threads=1), [40])
    many = case.program(native, output, threads=19)
    seen = []
    counts = iter([19, 8, 9, 1])
    monkeypatch.setattr(native_step, "WINDOW_SECONDS", 0)
    monkeypatch.setattr(ThreadCount, "update", lambda _, *times: seen.append(times) or next(counts))
    for _ in range(5):
        assert run(many, [40]).equal(expected)
    assert many.workspace.threads == 1
    assert all(wall > 0 and cpu > wait >= 0 for wall, cpu, wait in seen)


@pytest.mark.skipif(not all(map(shutil.which, emulated_neon.TOOLS)), reason="needs an Arm compiler and qemu")
def test_arm_cpus_are_told_apart(tmp_path):
    compiler, emulator = emulated_neon.TOOLS
    source = tmp_path / "main.c"
    source.write_text('#include "cpu_features.c"\nint main(void) { return ad_cpu_has_dotprod() + ad_cpu_has_i8mm(); }')
    subprocess.run([compiler, "-static", f"-I{build.SOURCES}", source, "-o", tmp_path / "main"], check=True)
    for cpu, num_features in (("cortex-a72", 0), ("neoverse-n1", 1), ("max", 2)):
        assert subprocess.run([emulator, "-cpu", cpu, tmp_path / "main"], check=False).returncode == num_features

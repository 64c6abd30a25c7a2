"""`make gpu-check` never passes what did not finish, and keeps what was found until then."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.paths import BENCHMARKS, ROOT

sys.path.append(str(BENCHMARKS))

import gpu_check
import gpu_wheels
from gpu_jobs import Job, SanitizerJob

FINDS = "print('{\"figure\": 1}', flush=True)"
HANGS = "import time; time.sleep(600)"


def python(*statements, kind=Job):
    return kind([sys.executable, "-c", "; ".join(statements)])


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "ROOT", tmp_path)
    monkeypatch.setattr(gpu_check, "POLL_SECONDS", 0.02)
    variables = os.environ | {"PYTHONPATH": str(BENCHMARKS), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def run(jobs, seconds=300, verdict_seconds=300):
        check = gpu_check.Check(jobs, {}, tmp_path / "out.json", variables)
        check.run(time.monotonic(), seconds, verdict_seconds)
        return check.exit_code(), json.loads(check.output.read_text())

    return run


@pytest.mark.parametrize(
    ("kind", "statements", "status"),
    [
        (Job, [FINDS], "passed"),
        (Job, [FINDS, "exit(1)"], "failed"),
        (Job, ["pass"], "failed"),
        (Job, ['print(\'{"failures": {"a": "b"}}\')'], "failed"),
        (Job, ["print('{\"tests_passed\": 0}')"], "failed"),
        (SanitizerJob, [FINDS, "print('========= ERROR SUMMARY: 0 errors')"], "passed"),
        (SanitizerJob, [FINDS, "print('========= ERROR SUMMARY: 10 errors')"], "failed"),
        (SanitizerJob, ["print('========= Error: Device not supported')", "exit(1)"], "skipped"),
    ],
)
def test_the_status_of_a_job_that_ends(check, kind, statements, status):
    code, file = check({"tests": python(*statements, kind=kind)})
    assert (code, file["results"]["tests"]["status"]) == (status == "failed", status)


def test_a_late_verdict_says_so_and_goes_on_beside_the_other_tests(check):
    waits = python("import os, time", "[time.sleep(0.01) for _ in iter(lambda: os.path.exists('began'), True)]", FINDS)
    code, file = check({"verdict": waits, "tests": python("open('began', 'w')", FINDS)}, verdict_seconds=0.2)
    assert (code, file["verdict"]["status"], file["results"]["verdict"]["status"]) == (0, "unfinished", "passed")


def test_a_job_that_hangs_is_ended_with_its_children_and_keeps_its_figures(check):
    child = f"subprocess.Popen([sys.executable, '-c', '{HANGS}'])"
    hangs = python("import json, subprocess, sys", f"print(json.dumps({{'child': {child}.pid}}), flush=True)", HANGS)
    code, file = check({"8b": hangs, "1b": python(FINDS)}, seconds=3)
    assert (code, [result["status"] for result in file["results"].values()]) == (2, ["unfinished", "not run"])
    assert ends(file["results"]["8b"]["child"])


def ends(pid):
    for _ in range(500):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.02)
    return False


def test_failures_and_skips_are_in_the_file_before_pytest_ends(check, tmp_path):
    (tmp_path / "test_planted.py").write_text("""
import json, time, pytest

def test_wrong(): assert 1 + 1 == 3
def test_absent(): pytest.skip("No weights.")
def test_last():
    while "skipped" not in (found := json.load(open("out.json"))["results"]["verdict"]):
        time.sleep(0.02)
    assert found["status"] == "failed"
""")
    code, file = check({"verdict": Job(gpu_check.pytest(1, "test_planted.py"))})
    result = file["results"]["verdict"]
    assert (code, result["tests_passed"], list(result["failures"])) == (1, 1, ["test_planted.py::test_wrong"])
    assert "No weights." in result["skipped"]["test_planted.py::test_absent"]


def test_the_jobs_name_tests_that_exist_and_leave_out_no_file_of_this_folder():
    jobs = gpu_check.make_jobs(gpus=2, rehearse=False)
    named = {ROOT / word for job in jobs.values() for word in job.command if word.startswith("tests/")}
    assert set(Path(__file__).parent.rglob("test_*.py")) <= named
    for test in gpu_check.ATTENTION_TESTS:
        path, name = test.split("::")
        assert f"def {name}(" in (ROOT / path).read_text()


def test_the_wheels_are_what_the_machine_lacks():
    names = set(map(gpu_wheels.name_of, gpu_wheels.requirements()))
    assert {"llguidance", "pydantic-settings"} <= names
    assert not names & {"torch", "huggingface-hub", "prometheus-client"}

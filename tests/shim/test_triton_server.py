"""A real Triton Inference Server on loopback. `make test-triton` builds the environment for it."""

import os
import re
import signal
import socket
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy
import psutil
import pytest

from autodeploy.cli.main import main
from tests.support.jobs import running, succeeds
from tests.support.paths import EXAMPLES
from tests.support.triton_tensors import column, greedy, texts

pytriton = pytest.importorskip("pytriton", reason="It needs the extra pytriton: make test-triton")
pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

FREE_PORTS = ["--http-port", "0", "--grpc-port", "0", "--metrics-port", "0"]


@pytest.fixture(scope="module", autouse=True)
def _workspaces():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:  # Short, for its sockets.
        patch.setenv("PYTRITON_HOME", folder)
        yield


@contextmanager
def serving(checkpoint, *flags):
    command = [sys.executable, "-m", "autodeploy", "triton", checkpoint, "--triton-model-name", "tiny", *FREE_PORTS]
    with running(*command, *flags) as job:
        job.urls = dict(
            zip(("http", "grpc", "metrics"), re.findall(r"\w+://[^ ,]+", job.line("Serving ")), strict=True)
        )
        yield job


@pytest.fixture(scope="module")
def server(checkpoint, adapter):
    with serving(checkpoint, "--lora", f"tuned={adapter}", "--instances", "2") as job:
        yield job
        job.process.send_signal(signal.SIGTERM)
        assert job.status(120) == 0, job.output


def ask(url, *prompts, length=9, adapter=""):
    options = {"max_output_len": column(length, dtype=numpy.int64), "lora_model_name": column(adapter)}
    with pytriton.client.ModelClient(url, "tiny") as client:
        rows = {name: tensor.repeat(len(prompts), axis=0) for name, tensor in options.items()}
        return texts(client.infer_batch(prompts=column(*prompts), **rows))


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_answers_with_and_without_an_adapter(server, protocol, reference, tuned):
    for name, module in (("", reference), ("tuned", tuned)):
        assert ask(server.urls[protocol], "one", "twö", adapter=name) == [greedy(module, x, 9) for x in ("one", "twö")]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_the_tensors_are_nemos_and_all_but_the_prompts_are_optional(server, protocol, reference):
    hot = {
        "top_k": column(0, 1, dtype=numpy.int_),
        "top_p": column(1, 1, dtype=numpy.single),
        "temperature": column(50, 50, dtype=numpy.single),
    }
    expected = greedy(reference, "one", 64)
    with pytriton.client.ModelClient(server.urls[protocol], "tiny") as client:
        assert texts(client.infer_batch(prompts=column("one"))) == [expected]
        assert [x == expected for x in texts(client.infer_batch(prompts=column("one", "one"), **hot))] == [False, True]


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_failure_is_a_triton_error_for_its_own_request_alone(server, protocol, reference):
    with ThreadPoolExecutor(6) as pool:
        asked = {
            (length, name): pool.submit(ask, server.urls[protocol], "one", length=length, adapter=name)
            for length in (60, 50, 40)
            for name in ("", "absent")
        }
    for (length, name), future in asked.items():
        if name:
            with pytest.raises(pytriton.client.exceptions.PyTritonClientInferenceServerError, match="'absent' is not"):
                future.result()
        else:
            assert future.result() == [greedy(reference, "one", length)]


def test_plain_json_and_metrics_on_loopback_only(server, reference):
    body = {"inputs": [{"name": "prompts", "shape": [1, 1], "datatype": "BYTES", "data": ["one"]}]}
    with httpx.Client(trust_env=False) as client:
        response = client.post(f"{server.urls['http']}/v2/models/tiny/infer", json=body)
        assert response.json()["outputs"][0]["data"] == [greedy(reference, "one", 64)]
        assert 'nv_inference_request_success{model="tiny"' in client.get(server.urls["metrics"]).text
    listening = [x for process in server.processes() for x in process.net_connections() if x.status == "LISTEN"]
    assert {x.laddr.ip.removeprefix("::ffff:") for x in listening} == {"127.0.0.1"}


def test_the_command_fails_when_triton_dies(checkpoint):
    with serving(checkpoint, "--instances", "1") as job:
        (triton,) = [x for x in psutil.Process(job.process.pid).children() if x.name() == "tritonserver"]
        triton.kill()
        assert job.status(120) == 1, job.output
    assert "autodeploy: error: Triton has stopped" in job.output


def test_a_taken_port_shows_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["triton", "absent", *FREE_PORTS, "--grpc-port", str(taken.getsockname()[1])]) == 1
    assert "another --host or --grpc_port" in capsys.readouterr().err


def test_the_example(checkpoint, adapter, reference, tuned):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        ports = {"http": one.getsockname()[1], "grpc": other.getsockname()[1]}
    command = [sys.executable, EXAMPLES / "triton_server.py", checkpoint, "--adapter", adapter]
    folders = os.pathsep.join(filter(None, (os.environ.get("LD_LIBRARY_PATH"), sysconfig.get_config_var("LIBDIR"))))
    output = succeeds(*command, "--ports", *ports.values(), LD_LIBRARY_PATH=folders)
    for name, module in (("base", reference), ("tuned", tuned)):
        answers = [greedy(module, prompt, 8) for prompt in ("The capital of France is", "Once upon a time")]
        for protocol, port in ports.items():
            assert f"{protocol}://127.0.0.1:{port} {name}: {answers}" in output

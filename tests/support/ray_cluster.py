"""A real Ray cluster of two nodes, and servers on it. It starts only in the namespace of `namespace.py`."""

import os
import secrets
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import yaml

from tests.support import jobs, server
from tests.support.namespace import NO_NAMESPACE, is_isolated

ADDRESS = "127.0.0.2:6379"  # For 127.0.0.1, Ray would look for a route to the internet.
LOST = "has lost its replica"  # What the front logs at the level info.
_OBJECT_STORE_BYTES = 100 * 2**20
# It ends its application only on SIGINT, which a background job's processes ignore.
_SERVE_COMMAND = """
import signal, ray.serve.scripts
signal.signal(signal.SIGINT, signal.default_int_handler)
ray.serve.scripts.cli()
"""


class Cluster:
    """The nodes, each a `jobs.Job`, and the variables with which a process finds them."""

    def __init__(self, nodes, variables):
        self.nodes = nodes
        self.variables = variables

    def actors(self, title):
        """The processes of the actors whose title has this text, as a list for each node."""
        found = []
        for node in self.nodes:
            found.append([])
            for process in psutil.Process(node.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if title in " ".join(process.cmdline()) and process.status() != psutil.STATUS_ZOMBIE:
                        found[-1].append(process)
        return found

    def replicas(self):
        return [process for on_node in self.actors(":Engine") for process in on_node]

    def kill_second_node(self):
        _kill_descendants(self.nodes.pop().process.pid)

    def mailbox(self):
        (process,) = [process for on_node in self.actors("ray::Mailbox") for process in on_node]
        return process


@contextmanager
def running(cpus_per_node=2, is_crowded=True, **variables):
    """Starts the nodes. Their CPUs are only what Ray hands out, so they need not exist.

    In a crowded cluster, replicas share the real cores, so their threads must not spin.
    """
    if not is_isolated():
        raise SystemExit(NO_NAMESPACE)
    with TemporaryDirectory(prefix="ray") as folder, ExitStack() as stack:
        Path(folder, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")  # With it, Ray asks no provider.
        variables = {
            "HOME": folder,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "HF_HUB_OFFLINE": "1",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback is then the node's address.
            "RAY_TMPDIR": folder,
            "RAY_worker_niceness": "0",  # Otherwise any other work on the machine starves the replicas.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_memory_monitor_refresh_ms": "0",
            **({"OMP_WAIT_POLICY": "passive"} if is_crowded else {}),
            **variables,
        }
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
        start += [f"--num-cpus={cpus_per_node}", "--num-gpus=0", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
        head = ["--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats"]
        nodes = []
        for number, role in enumerate((head, [f"--address={ADDRESS}"])):
            ports = [f"--min-worker-port={20000 + 2000 * number}", f"--max-worker-port={21999 + 2000 * number}"]
            own = [*role, *ports, f"--node-ip-address=127.0.0.{2 + number}", "--dashboard-agent-listen-port=0"]
            joins = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(number)}  # With 0, no node may join another.
            node = stack.enter_context(jobs.running(*start, *own, **variables | joins))
            stack.callback(_kill_descendants, node.process.pid)  # A worker's title overwrites the job's mark.
            while "Ray runtime started" not in node.line(""):
                pass
            nodes.append(node)
        yield Cluster(nodes, variables | {"RAY_ADDRESS": ADDRESS})


@contextmanager
def serving(cluster, model, *flags):
    """Runs `autodeploy ray-serve`. The result has the lines of its output so far as `log`."""
    command = [sys.executable, "-m", "autodeploy", "ray-serve", model, "--port", 0, "--log_level", "warning", *flags]
    with jobs.running(*command, **cluster.variables) as job:
        url = job.line("Serving ").rpartition(" at ")[2]
        with _served(url, job, signal.SIGTERM) as served:
            yield served


@contextmanager
def serving_config(cluster, config, folder):
    """Deploys a config file of Serve, which must name port 8000, and waits until its API answers."""
    shut_down = "import ray.serve; ray.init(address='auto'); ray.serve.shutdown()"
    jobs.succeeds(sys.executable, "-c", shut_down, **cluster.variables)  # `ray-serve` leaves Serve without a proxy.
    path = folder / "serve_config.yaml"
    path.write_text(yaml.safe_dump(config))
    command = [sys.executable, "-c", _SERVE_COMMAND, "run", path]
    url = "http://127.0.0.1:8000"
    with jobs.running(*command, **cluster.variables) as job, _served(url, job, signal.SIGINT) as served:

        def is_up():
            assert job.process.poll() is None, "".join(served.log)
            time.sleep(0.5)
            with suppress(httpx.TransportError):
                return served.http.get("/health").status_code == 200

        server.wait_for(is_up, 600)
        yield served


@contextmanager
def _served(url, job, stop_signal):
    with server.Served(url, job=job) as served:
        served.log = []
        reader = threading.Thread(target=lambda: [served.log.append(line) for line in job.process.stdout], daemon=True)
        reader.start()
        try:
            yield served
        except BaseException:
            print(job.output, *served.log[-100:], sep="")
            raise
        finally:
            job.process.send_signal(stop_signal)  # It then deletes its replicas.
            job.process.wait(120)
            reader.join(10)


def wait_for_replicas(served, count):
    """Waits until so many replicas answer."""

    def all_answer():
        time.sleep(0.5)
        served.http.get("/metrics")  # It drops the records of earlier steps.
        for _ in range(2 * count):
            served.http.get("/health_generate")
        return len({record["replica"] for record in served.http.get("/metrics").json()}) == count

    server.wait_for(all_answer, 600)


def _kill_descendants(pid):
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()

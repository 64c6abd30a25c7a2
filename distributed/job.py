"""The processes of a job: it starts or finds them, and makes sure that they end together."""

import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from autodeploy.distributed import launchers
from autodeploy.distributed.client import ControlClient
from autodeploy.distributed.control import ControlGroup
from autodeploy.distributed.dispatcher import expect
from autodeploy.distributed.host import host_id
from autodeploy.distributed.launchers import Launcher
from autodeploy.distributed.messages import JOB_PROTOCOL, Exit
from autodeploy.distributed.rendezvous import RendezvousInfo
from autodeploy.errors import AutoDeployError, RankError, describe

logger = logging.getLogger(__name__)

Serve = Callable[[ControlClient], bool]  # Runs a job's commands on a rank. Returns whether the job ended as it should.

_GRACE_SECONDS = 3  # For the callers of a failed job to get their errors.
_PR_SET_PDEATHSIG = 1  # From <linux/prctl.h>.


class Job:
    """Rank 0's connections to all other ranks."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self.control = ControlGroup(timeout, JOB_PROTOCOL)
        self._pid = os.getpid()
        self.control.on_failure(self._handle_failure)

    def _handle_failure(self, error: AutoDeployError) -> None:
        logger.error("%s", error)


class SpawnedJob(Job):
    """Ranks that this process starts for one LLM. They run `python -m module`, and never the caller's script."""

    def __init__(self, size: int, timeout: float, module: str) -> None:
        super().__init__(size, timeout)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._closed = threading.Event()
        self.control.describe_death = self._describe_death
        try:
            self.control.accept_workers(
                range(1, size), on_other_hosts=False, send_rendezvous=partial(self._spawn, module)
            )
        except BaseException:
            self.close()
            raise

    def _spawn(self, module: str, rendezvous: RendezvousInfo) -> None:
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        environment = os.environ | {"PYTHONPATH": paths, launchers.VARIABLE: "none"}
        for rank in range(1, self.size):
            arguments = (rank, module, environment, rendezvous)
            threading.Thread(target=self._run_rank, args=arguments, name=f"autodeploy-rank-{rank}", daemon=True).start()

    def _run_rank(self, rank: int, module: str, environment: dict[str, str], rendezvous: RendezvousInfo) -> None:
        """Starts a rank and waits for its end, because the system kills it when the thread that started it ends."""
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(rank)],
                stdin=subprocess.PIPE,  # Other users could read the key from an argument.
                stdout=2,  # The caller's output stays its own.
                env=environment,
                start_new_session=True,  # Ctrl-C is for the caller, who may well go on.
            )
            self._processes[rank] = process
            if self._closed.is_set():
                process.kill()
            process.communicate(_encode_rendezvous(rendezvous))
        except OSError as error:
            self.control.fail(RankError(f"Rank {rank} cannot be started ({describe(error)})."))
        else:
            self.control.fail(RankError(f"Rank {rank} died{self._describe_death(rank)}."))

    def _describe_death(self, rank: int) -> str:
        try:
            status = self._processes[rank].wait(1)
        except subprocess.TimeoutExpired:
            return ""
        if status >= 0:
            return f" (exit status {status})"
        cause = f"signal {-status}, {signal.strsignal(-status)}"
        if status == -signal.SIGKILL:
            cause += "; the system sends that when memory runs out"
        return f" ({cause})"

    def _handle_failure(self, error: AutoDeployError) -> None:
        super()._handle_failure(error)
        self._kill()

    def _kill(self) -> None:
        self._closed.set()
        for process in list(self._processes.values()):
            process.kill()

    def close(self) -> None:
        """Ends the ranks. In a fork of the process that started them, this does nothing."""
        if os.getpid() != self._pid:
            return
        self.control.close()
        self._kill()
        for process in list(self._processes.values()):
            # One that is stuck in the kernel must not hold up the caller.
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)


class LaunchedJob(Job):
    """Ranks that mpirun or torchrun has started. They serve every LLM of this process, and end with it."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        super().__init__(launcher.size, timeout)
        self.launcher = launcher
        hosts = _gather_hosts(launcher, timeout)
        weakref.finalize(self, self._close)  # At exit, and after the finalizers of all LLMs, which are younger.
        try:
            self.control.accept_workers(range(1, self.size), len(hosts) > 1, self._send_rendezvous)
        except RankError as error:
            self.control.fail(error)
            raise

    def _send_rendezvous(self, rendezvous: RendezvousInfo) -> None:
        self.launcher.all_gather(_encode_rendezvous(rendezvous))

    def _handle_failure(self, error: AutoDeployError) -> None:
        """Exits soon, upon which the launcher ends all ranks. Nothing else frees a rank that waits inside MPI."""
        super()._handle_failure(error)
        timer = threading.Timer(_GRACE_SECONDS, _exit, [1])
        timer.daemon = True
        timer.start()

    def _close(self) -> None:
        if os.getpid() != self._pid:
            return
        if self.control.failure:
            _exit(1)
        self.control.close(last_command=Exit())


_launched_job: LaunchedJob | None = None
_launched_job_lock = threading.Lock()


def join_launcher(serve: Serve, timeout: float) -> LaunchedJob | None:
    """Joins the job of the launcher that started this process, if one did. Only rank 0 returns.

    Args:
        serve: What all other ranks run. They exit when it returns.
        timeout: The seconds within which all ranks must call this.

    Returns:
        The job, which is the same for all calls, or None without a launcher.
    """
    global _launched_job
    with _launched_job_lock:
        launcher = launchers.find_launcher()
        if launcher:
            if launcher.rank != 0:
                _serve_launched(launcher, serve, timeout)
            _launched_job = LaunchedJob(launcher, timeout)
            os.environ[launchers.VARIABLE] = "none"  # Programs that the script starts are not ranks.
        if _launched_job and _launched_job._pid == os.getpid():
            return _launched_job
        return None


def _serve_launched(launcher: Launcher, serve: Serve, timeout: float) -> NoReturn:
    status = 1
    try:
        _gather_hosts(launcher, timeout)
        rendezvous = _decode_rendezvous(launcher.all_gather(b"")[0])
        client = ControlClient(rendezvous, launcher.rank, JOB_PROTOCOL)
        _leave_signals_to_rank_0()
        if serve(client):
            _flush()
            launcher.finish()
            status = 0
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        logger.error("Rank %d: %s", launcher.rank, error, exc_info=not isinstance(error, AutoDeployError))
    finally:
        _exit(status)  # An exception would run the script's handlers, and only rank 0 is to finish the script.


def serve_spawned(serve: Serve) -> NoReturn:
    """Connects a rank that `SpawnedJob` has started to rank 0, runs `serve`, and exits."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # This ends even a rank that hangs.
    rendezvous = _decode_rendezvous(sys.stdin.buffer.read())
    client = ControlClient(rendezvous, int(sys.argv[1]), JOB_PROTOCOL)
    client.on_driver_lost = lambda: _exit(0)
    _leave_signals_to_rank_0()
    serve(client)
    _exit(0)


def _leave_signals_to_rank_0() -> None:
    """Ignores the signals that launchers and service managers send to all ranks.

    Rank 0 may finish its requests first, and the others end with it.
    """
    with suppress(ValueError):  # Only the main thread may set a handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)


def _encode_rendezvous(rendezvous: RendezvousInfo) -> bytes:
    """Encodes it as text, since a launcher may strip trailing whitespace from what it carries."""
    header, blobs = JOB_PROTOCOL.encode(rendezvous)
    return header + b"\n" + b"".join(blobs).hex().encode()


def _decode_rendezvous(data: bytes) -> RendezvousInfo:
    header, body = data.split(b"\n")
    return expect(RendezvousInfo, JOB_PROTOCOL.decode(header, bytearray.fromhex(body.decode())))


def _gather_hosts(launcher: Launcher, timeout: float) -> set[bytes]:
    """Waits for all ranks, and returns their hosts. At the timeout it exits, since nothing else ends that wait."""

    def give_up() -> None:
        logger.error("Not every rank of %s has called LLM(...) within rank_timeout=%g s.", launcher.name, timeout)
        _exit(1)

    timer = threading.Timer(timeout, give_up)
    timer.start()
    try:
        return set(launcher.all_gather(host_id().encode()))
    finally:
        timer.cancel()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _exit(status: int) -> NoReturn:
    _flush()
    os._exit(status)

"""The processes of a job: starting or finding them, and seeing to it that they end together."""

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
from typing import Any, NoReturn

from autodeploy.distributed import launchers, serialization
from autodeploy.distributed.connection import RendezvousInfo, host_id
from autodeploy.distributed.control import ControlClient, ControlGroup
from autodeploy.distributed.launchers import Launcher
from autodeploy.errors import AutoDeployError, RankError, describe

logger = logging.getLogger(__name__)

Serve = Callable[[ControlClient], bool]  # Takes a job's orders. Returns whether it ended as it should.

_GRACE_SECONDS = 3  # For the callers of a failed job to get their errors.


class Job:
    """Rank 0's hold on all others."""

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self.control = ControlGroup(timeout)
        self._pid = os.getpid()
        self.control.on_failure(self._end_badly)

    def _end_badly(self, error: AutoDeployError) -> None:
        logger.error("%s", error)


class SpawnedJob(Job):
    """Ranks that serve one LLM. They run `module`, and never the caller's script."""

    def __init__(self, size: int, timeout: float, module: str) -> None:
        super().__init__(size, timeout)
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._closed = threading.Event()
        self.control.explain_loss = self._explain_loss
        try:
            self.control.recruit(range(1, size), False, lambda invitation: self._spawn(module, invitation))
        except BaseException:
            self.close()
            raise

    def _spawn(self, module: str, invitation: RendezvousInfo) -> None:
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        environment = os.environ | {"PYTHONPATH": paths, launchers.VARIABLE: "none"}

        def keep(rank: int) -> None:
            """The system kills a rank when the thread that started it ends, so this one stays for as long as it."""
            try:
                process = self._processes[rank] = subprocess.Popen(
                    [sys.executable, "-P", "-m", module, str(rank)],
                    stdin=subprocess.PIPE,  # Other users could read the key from an argument.
                    stdout=2,  # The caller's output stays its own.
                    env=environment,
                    start_new_session=True,  # Ctrl-C is for the caller, who may well go on.
                )
                if self._closed.is_set():
                    process.kill()
                process.communicate(_packed(invitation))
            except OSError as error:
                self.control.fail(RankError(f"Rank {rank} cannot be started ({describe(error)})."))
            else:
                self.control.fail(RankError(f"Rank {rank} died{self._explain_loss(rank)}."))

        for rank in range(1, self.size):
            threading.Thread(target=keep, args=(rank,), name=f"autodeploy-rank-{rank}", daemon=True).start()

    def _explain_loss(self, rank: int) -> str:
        try:
            status = self._processes[rank].wait(1)
        except subprocess.TimeoutExpired:
            return ""
        hint = "; the system sends that when memory runs out" if status == -signal.SIGKILL else ""
        return f" (exit status {status})" if status >= 0 else f" (signal {-status}, {signal.strsignal(-status)}{hint})"

    def _end_badly(self, error: AutoDeployError) -> None:
        super()._end_badly(error)
        self._kill()

    def _kill(self) -> None:
        self._closed.set()
        for process in list(self._processes.values()):
            process.kill()

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.control.close()
            self._kill()
            for process in list(self._processes.values()):
                with suppress(
                    subprocess.TimeoutExpired
                ):  # One that is stuck in the kernel must not hold up the caller.
                    process.wait(10)


class LaunchedJob(Job):
    """Ranks that a launcher started. They serve every LLM of this process, and end with it."""

    def __init__(self, launcher: Launcher, timeout: float) -> None:
        super().__init__(launcher.size, timeout)
        self.launcher = launcher
        hosts = _meet(launcher, timeout)
        weakref.finalize(self, self._dismiss)  # At exit, and after the finalizers of all LLMs, which are younger.
        try:
            self.control.recruit(range(1, self.size), len(hosts) > 1, self._invite)
        except RankError as error:
            self.control.fail(error)
            raise

    def _invite(self, invitation: RendezvousInfo) -> None:
        self.launcher.all_gather(_packed(invitation))

    def _end_badly(self, error: AutoDeployError) -> None:
        """A launcher ends all ranks when one fails. Nothing else frees a rank that waits inside MPI."""
        super()._end_badly(error)
        timer = threading.Timer(_GRACE_SECONDS, _exit, [1])
        timer.daemon = True
        timer.start()

    def _dismiss(self) -> None:
        if os.getpid() == self._pid:
            if self.control.failure:
                _exit(1)
            self.control.close(last_order={"order": "exit"})


_launched: LaunchedJob | None = None
_joining = threading.Lock()


def join_launcher(serve: Serve, timeout: float) -> LaunchedJob | None:
    """Rank 0 gets the job. All others stay in `serve`, and exit. Without a launcher this does nothing."""
    global _launched
    with _joining:
        if launcher := launchers.find_launcher():
            if launcher.rank:
                _serve_launched(launcher, serve, timeout)
            _launched = LaunchedJob(launcher, timeout)
            os.environ[launchers.VARIABLE] = "none"  # Programs that the script starts are not ranks.
        return _launched if _launched and _launched._pid == os.getpid() else None


def _serve_launched(launcher: Launcher, serve: Serve, timeout: float) -> NoReturn:
    status = 1
    try:
        _meet(launcher, timeout)
        orders = ControlClient(_unpacked(launcher.all_gather(b"")[0]), launcher.rank)
        _leave_signals_to_rank_0()
        if serve(orders):
            _flush()
            launcher.finish()
            status = 0
    except KeyboardInterrupt:
        status = 130
    except Exception as error:
        logger.error("Rank %d: %s", launcher.rank, error, exc_info=not isinstance(error, AutoDeployError))
    finally:
        _exit(status)  # An exception would run the handlers of a script that is rank 0's to finish.


def serve_spawned(serve: Serve) -> NoReturn:
    """The life of a rank that `SpawnedJob` has started."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG, which reaches even a rank that hangs.
    orders = ControlClient(_unpacked(sys.stdin.buffer.read()), int(sys.argv[1]))
    orders.on_loss = lambda: _exit(0)
    _leave_signals_to_rank_0()
    serve(orders)
    _exit(0)


def _leave_signals_to_rank_0() -> None:
    """Launchers and service managers signal all ranks. Rank 0 may finish its requests first; the rest end with it."""
    with suppress(ValueError):  # Only the main thread may.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)


def _packed(invitation: RendezvousInfo) -> bytes:
    header, blobs = serialization.encode(invitation)
    return header + b"\n" + b"".join(blobs).hex().encode()


def _unpacked(data: bytes) -> Any:
    header, body = data.split(b"\n")
    return serialization.decode(header, bytearray.fromhex(body.decode()))


def _meet(launcher: Launcher, timeout: float) -> set[bytes]:
    """Waits for all ranks, and gives their hosts. Nothing but an exit gets a process out of that wait."""

    def give_up() -> None:
        logger.error("Not every rank of %s has called LLM(...) within rank_timeout=%g s.", launcher.name, timeout)
        _exit(1)

    (timer := threading.Timer(timeout, give_up)).start()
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

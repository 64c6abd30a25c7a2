"""The gateway's handle on the process of one model."""

import asyncio
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple, Self

import psutil

from autodeploy.serve.gateway.messages import Failed, Ready, Start

EXIT_SECONDS = 30  # After which a process that was told to end is killed. It may still be writing the compile cache.

_MAIN = "autodeploy.serve.gateway.model_main"


class Memory(NamedTuple):
    """The bytes that a model holds in the host's memory."""

    resident: int
    mapped: int  # The part that belongs to files, such as cached weights. The system counts it as available.


class ModelProcess:
    """A process that loads and serves one model. `start` makes it.

    Attributes:
        socket_path: Where it serves, once it is ready.
        ready: What it has reported of the loaded model, or None while it loads.
    """

    def __init__(self, process: asyncio.subprocess.Process, link: socket.socket, message: Start) -> None:
        self.socket_path = message.socket_path
        self.ready: Ready | None = None
        self.pid = process.pid
        self._process = process
        self._link = link
        self._message = message

    @classmethod
    async def start(cls, message: Start) -> Self:
        """Starts the process, which then waits for `load`."""
        message.socket_path.unlink(missing_ok=True)
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", _MAIN, str(theirs.fileno())),
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": paths},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the gateway.
            )
        return cls(process, ours, message)

    async def load(self) -> Failed | None:
        """Loads the model. If that fails, this returns why, once the process has ended."""
        loop = asyncio.get_running_loop()
        data = b""
        with suppress(ConnectionError):
            await loop.sock_sendall(self._link, pickle.dumps(self._message))
            while part := await loop.sock_recv(self._link, 2**16):
                data += part
        answer = pickle.loads(data) if data else None
        if isinstance(answer, Ready):
            self.ready = answer
            return None
        await self.stop()
        return answer or Failed(await self.wait(), lacks_memory=self._process.returncode == -signal.SIGKILL)

    async def wait(self) -> str:
        """Waits for the process to end, and returns a sentence that says how it did."""
        status = await self._process.wait()
        if status >= 0:
            return f"Its process has ended with the status {status}."
        cause = f"signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            cause += ", which the system sends when memory runs out"
        return f"Its process was ended by {cause}."

    async def stop(self) -> None:
        """Ends the process, whose open requests get an error, and waits until it has gone."""
        self._link.close()
        try:
            await asyncio.wait_for(self._process.wait(), EXIT_SECONDS)
        except TimeoutError:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()

    def memory(self) -> Memory:
        """Measures the process and its ranks."""
        resident = mapped = 0
        for pid in {self.pid, *(self.ready.pids if self.ready else ())}:
            with suppress(psutil.Error):
                info = psutil.Process(pid).memory_info()
                resident += info.rss
                mapped += getattr(info, "shared", 0)  # Only Linux has it.
        return Memory(resident, mapped)

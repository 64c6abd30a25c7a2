"""The main loop of every rank but rank 0. The ranks that an LLM starts itself run this module.

Such a rank connects to rank 0 first, and imports PyTorch only afterwards.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial

from autodeploy.distributed import job
from autodeploy.distributed.client import ControlClient
from autodeploy.distributed.dispatcher import Dispatcher
from autodeploy.distributed.host import HostResources
from autodeploy.distributed.messages import DescribeHost, Exit, StartReplica, StartWorker
from autodeploy.distributed.serialization import Codec

_EXIT_SECONDS = 5  # For each role to end.

Role = Callable[[ControlClient], None]  # What a rank does for one LLM, until its driver disconnects.


def join_launcher(timeout: float) -> job.LaunchedJob | None:
    """Joins the job of mpirun or torchrun, if there is one. Only rank 0 returns from this."""
    return job.join_launcher(serve, timeout)


def serve(client: ControlClient) -> bool:
    """Takes a role in each LLM that rank 0 makes. Returns whether the job has ended as it should."""
    return _Rank(client).serve()


class _Rank:
    """Handles the commands of the job. Each role runs on a thread of its own, since LLMs may exist at the same time."""

    def __init__(self, client: ControlClient) -> None:
        self._client = client
        self._threads: list[threading.Thread] = []
        self._has_exited = False

    def serve(self) -> bool:
        # These take seconds, during which rank 0 opens the model. `HostResources` then counts their memory.
        from autodeploy.executor.messages import REPLICA_PROTOCOL
        from autodeploy.executor.replica_main import run_replica
        from autodeploy.worker.messages import WORKER_PROTOCOL
        from autodeploy.worker.worker import Worker

        logging.getLogger("autodeploy").setLevel(logging.ERROR)  # Rank 0 gives the same warnings.
        dispatcher = Dispatcher()
        dispatcher.add(DescribeHost, self._describe_host)
        dispatcher.add(StartWorker, partial(self._start, lambda client: Worker(client).serve(), WORKER_PROTOCOL))
        dispatcher.add(StartReplica, partial(self._start, run_replica, REPLICA_PROTOCOL))
        dispatcher.add(Exit, self._exit)
        for command in self._client.commands():
            dispatcher.dispatch(command)
            if self._has_exited:
                return not any(thread.is_alive() for thread in self._threads)
        return False

    def _describe_host(self, command: DescribeHost) -> None:
        self._client.reply(HostResources.here())

    def _start(self, role: Role, protocol: Codec, command: StartWorker | StartReplica) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        thread = threading.Thread(target=self._run_role, args=(role, protocol, command), daemon=True)
        self._threads.append(thread)
        thread.start()

    def _run_role(self, role: Role, protocol: Codec, command: StartWorker | StartReplica) -> None:
        try:
            client = ControlClient(command.rendezvous, self._client.rank, protocol)
        except Exception as error:
            self._client.report_error(error)
            return
        try:
            role(client)
        except Exception as error:
            client.report_error(error)
        finally:
            client.close()

    def _exit(self, command: Exit) -> None:
        for thread in self._threads:
            thread.join(_EXIT_SECONDS)
        self._has_exited = True


if __name__ == "__main__":
    job.serve_spawned(serve)

"""What every rank but the first does. Those that an LLM starts run this module, and import the rest later."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from autodeploy.distributed import job
from autodeploy.distributed.control import ControlClient

_LEAVING_SECONDS = 5


def join_launcher(timeout: float) -> job.LaunchedJob | None:
    """Under mpirun or torchrun, only rank 0 returns from this."""
    return job.join_launcher(serve, timeout)


def serve(orders: ControlClient) -> bool:
    """Takes a part in each LLM that rank 0 makes, on a thread of its own. Returns whether rank 0 ended the job."""
    from autodeploy.distributed.placement import HostResources
    from autodeploy.executor import cluster  # noqa: F401  It names the data that may arrive.

    logging.getLogger("autodeploy").setLevel(logging.ERROR)  # Rank 0 gives the same warnings.
    threads: list[threading.Thread] = []
    for order in orders:
        if order["order"] == "describe":
            orders.answer(HostResources.here())
        elif order["order"] == "exit":
            for thread in threads:
                thread.join(_LEAVING_SECONDS)
            return not any(thread.is_alive() for thread in threads)
        else:
            role = _lead if order["order"] == "lead" else _follow
            threads = [thread for thread in threads if thread.is_alive()]
            threads.append(threading.Thread(target=_play, args=(role, order["invitation"], orders), daemon=True))
            threads[-1].start()
    return False


def _play(role: Callable[[ControlClient], None], invitation: Any, job_orders: ControlClient) -> None:
    try:
        orders = ControlClient(invitation, job_orders.rank)
    except Exception as error:
        return job_orders.report(error)
    try:
        role(orders)
    except Exception as error:
        orders.report(error)
    finally:
        orders.close()


def _follow(orders: ControlClient) -> None:
    from autodeploy.worker.worker import Worker

    Worker(orders).serve()


def _lead(orders: ControlClient) -> None:
    from autodeploy.executor.replica_main import lead

    lead(orders)


if __name__ == "__main__":
    job.serve_spawned(serve)

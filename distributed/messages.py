"""The messages that every rank sends to its driver, and the commands that rank 0 gives to the other ranks of a job.

There are two more protocols: `worker/messages.py` for a tensor-parallel group, and `executor/messages.py` for a
data-parallel replica. Importing this one does not import PyTorch.
"""

from dataclasses import dataclass

from autodeploy.distributed.host import HostResources
from autodeploy.distributed.rendezvous import RendezvousInfo
from autodeploy.distributed.serialization import Codec
from autodeploy.errors import AutoDeployError

# From a rank to its driver, in every protocol.


@dataclass
class Heartbeat:
    """The rank is alive."""


@dataclass
class Progress:
    """The rank is still working on a command, so the wait for its reply begins anew."""


@dataclass
class Reply:
    """The result of a command."""

    message: object


@dataclass
class Notification:
    """A message that the driver has not asked for."""

    message: object


@dataclass
class Failure:
    """The rank cannot go on."""

    error: AutoDeployError


def protocol(*records: type) -> Codec:
    """Returns the codec of a protocol. `records` are its messages, and all dataclasses that those may hold."""
    return Codec(Heartbeat, Progress, Reply, Notification, Failure, *records)


# From rank 0 to the other ranks of a job.


@dataclass
class DescribeHost:
    """Asks for the rank's `HostResources`."""


@dataclass
class StartWorker:
    """Makes the rank a worker of the tensor-parallel group whose driver waits at `rendezvous`."""

    rendezvous: RendezvousInfo


@dataclass
class StartReplica:
    """Makes the rank the driver of a data-parallel replica. Rank 0 waits for it at `rendezvous`."""

    rendezvous: RendezvousInfo


@dataclass
class Exit:
    """The job has ended as it should. Rank 0 closes the connection after this."""


JOB_PROTOCOL = protocol(DescribeHost, StartWorker, StartReplica, Exit, HostResources, RendezvousInfo)

"""The programs that can start ranks for us: mpirun and torchrun. The ranks first find each other through them."""

import ctypes
import os
import sys
from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

from autodeploy.errors import OptionError, RankError, describe

VARIABLE = "AUTODEPLOY_LAUNCHER"
_MAX_BYTES = 1 << 13  # That a rank may put into an all-gather.


class Launcher(ABC):
    """A program that has started this process as one of `size` ranks."""

    name: str

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    @abstractmethod
    def all_gather(self, data: bytes) -> list[bytes]:
        """Waits for all ranks, and returns the data that each has passed. Trailing whitespace may be lost."""

    def finish(self) -> None:  # noqa: B027
        """Signs off before the rank exits with success, and without the interpreter's clean-up. It need not return."""


class Mpirun(Launcher):
    """The launcher of Open MPI or MPICH."""

    name = "mpirun"
    world: Any = None  # A communicator of our own, apart from any that the script uses.

    def all_gather(self, data: bytes) -> list[bytes]:
        if Mpirun.world is None:
            Mpirun.world = self._init_mpi().COMM_WORLD.Dup()
        gathered = bytearray(self.size * _MAX_BYTES)
        Mpirun.world.Allgather(data.ljust(_MAX_BYTES), gathered)  # The capital letter means no pickle.
        return [bytes(gathered[at : at + _MAX_BYTES]).rstrip() for at in range(0, len(gathered), _MAX_BYTES)]

    def _init_mpi(self) -> Any:
        """Initializes MPI, unless the script has done so, and returns the module `mpi4py.MPI`."""
        advice = "Install mpi4py, and set MPI4PY_LIBMPI to the MPI library that belongs to this mpirun."
        if "OMPI_COMM_WORLD_SIZE" in os.environ:  # mpi4py would prefer the mpich wheel's, where that is installed.
            os.environ.setdefault("MPI4PY_LIBMPI", os.pathsep.join(["libmpi.so.40", "libmpi.40.dylib", "libmpi.so"]))
        try:
            import mpi4py

            if "mpi4py.MPI" not in sys.modules:
                mpi4py.rc(initialize=False, finalize=True)
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise RankError(f"MPI does not load ({describe(error)}). {advice}") from error
        if not MPI.Is_initialized():  # mpi4py's own call holds the GIL while it waits, so nothing could time it out.
            ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int()))
            MPI.COMM_WORLD.Set_errhandler(MPI.ERRORS_RETURN)
        size = MPI.COMM_WORLD.Get_size()
        if size != self.size:
            raise RankError(f"mpirun started {self.size} ranks, but the MPI library sees {size}. {advice}")
        return MPI

    def finish(self) -> None:
        from mpi4py import MPI

        MPI.Finalize()
        # MPICH signs off in one of C's exit handlers. Without that, mpirun kills rank 0 and loses its exit status.
        ctypes.PyDLL(None).exit(0)


class Torchrun(Launcher):
    """PyTorch's launcher. The ranks exchange data through its key-value store."""

    name = "torchrun"
    _store: Any = None
    _round = 0

    def all_gather(self, data: bytes) -> list[bytes]:
        if self._store is None:
            import torch.distributed

            self._store, _, _ = next(torch.distributed.rendezvous("env://", timeout=timedelta(days=30)))
        self._round += 1
        prefix = f"autodeploy/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self._round}"
        self._store.set(f"{prefix}/{self.rank}", data)
        return [self._store.get(f"{prefix}/{rank}") for rank in range(self.size)]


# Each launcher, with the environment variables that identify it, hold the rank, and hold the number of ranks.
_LAUNCHERS: list[tuple[type[Launcher], str, str, str]] = [
    (Torchrun, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"),
    (Mpirun, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    (Mpirun, "PMI_SIZE", "PMI_RANK", "PMI_SIZE"),
]


def find_launcher() -> Launcher | None:
    """Returns the launcher that has started this process, if any.

    A job of one rank counts as having none, so it may start ranks of its own.

    Raises:
        OptionError: If AUTODEPLOY_LAUNCHER has an unknown value.
    """
    wanted = os.environ.get(VARIABLE) or "auto"
    if wanted == "none":
        return None
    if wanted != "auto":
        raise OptionError(f"{VARIABLE} is {wanted!r}, and must be auto or none.")
    for kind, marker_variable, rank_variable, size_variable in _LAUNCHERS:
        if {marker_variable, rank_variable, size_variable} <= os.environ.keys():
            size = int(os.environ[size_variable])
            if size <= 1:
                return None
            return kind(int(os.environ[rank_variable]), size)
    return None

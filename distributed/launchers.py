"""The programs that start ranks for us: mpirun and torchrun. They bring the ranks their first word of each other."""

import ctypes
import os
import sys
from abc import ABC, abstractmethod
from datetime import timedelta
from typing import Any

from autodeploy.errors import OptionError, RankError, describe

VARIABLE = "AUTODEPLOY_LAUNCHER"
_MOST_BYTES = 1 << 13


class Launcher(ABC):
    name: str

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    @abstractmethod
    def all_gather(self, data: bytes) -> list[bytes]: ...

    def finish(self) -> None:  # noqa: B027
        """For a rank that is about to exit with success, and without the interpreter's clean-up. It need not return."""


class Mpirun(Launcher):
    name = "mpirun"
    world: Any = None  # A communicator of our own, apart from any that the script uses.

    def all_gather(self, data: bytes) -> list[bytes]:
        if Mpirun.world is None:
            Mpirun.world = self._start().COMM_WORLD.Dup()
        gathered = bytearray(self.size * _MOST_BYTES)
        Mpirun.world.Allgather(data.ljust(_MOST_BYTES), gathered)  # The capital letter means no pickle.
        return [bytes(gathered[at : at + _MOST_BYTES]).rstrip() for at in range(0, len(gathered), _MOST_BYTES)]

    def _start(self) -> Any:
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
        if (size := MPI.COMM_WORLD.Get_size()) != self.size:
            raise RankError(f"mpirun started {self.size} ranks, but the MPI library sees {size}. {advice}")
        return MPI

    def finish(self) -> None:
        from mpi4py import MPI

        MPI.Finalize()
        # MPICH signs off in one of C's exit handlers. Without that, mpirun kills rank 0 and loses its exit status.
        ctypes.PyDLL(None).exit(0)


class Torchrun(Launcher):
    name = "torchrun"
    _store: Any = None
    _round = 0

    def all_gather(self, data: bytes) -> list[bytes]:
        if self._store is None:
            import torch.distributed

            self._store = next(torch.distributed.rendezvous("env://", timeout=timedelta(days=30)))[0]
        self._round += 1
        prefix = f"autodeploy/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{self._round}"
        self._store.set(f"{prefix}/{self.rank}", data)
        return [self._store.get(f"{prefix}/{rank}") for rank in range(self.size)]


_SIGNS: list[tuple[type[Launcher], str, str, str]] = [  # The variables that say which launcher, rank and size.
    (Torchrun, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"),
    (Mpirun, "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    (Mpirun, "PMI_SIZE", "PMI_RANK", "PMI_SIZE"),
]


def find_launcher() -> Launcher | None:
    """The one that started this process. A job of one rank counts as none, so it may start ranks of its own."""
    if (wanted := os.environ.get(VARIABLE) or "auto") not in ("auto", "none"):
        raise OptionError(f"{VARIABLE} is {wanted!r}, and must be auto or none.")
    for kind, sign, rank, size in _SIGNS if wanted == "auto" else ():
        if {sign, rank, size} <= os.environ.keys():
            return kind(int(os.environ[rank]), count) if (count := int(os.environ[size])) > 1 else None
    return None

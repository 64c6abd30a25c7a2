"""Every call to CUDA itself. The rest of the back end runs on any device, so tests can put a stand-in here."""

import gc
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch import Tensor

_whole_device = threading.RLock()  # A wait for the whole device would break a capture on another thread.


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for each device, since cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream(device)


class Gpu:
    def __init__(self, device: str) -> None:
        index = torch.device(device).index
        self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        properties = torch.cuda.get_device_properties(self.device)
        self.multiprocessors, self.has_bfloat16 = properties.multi_processor_count, properties.major >= 8
        self.capability = properties.major, properties.minor
        self.shared_memory = properties.shared_memory_per_block_optin  # The bytes that one block may ask for.
        self._graph_pool: tuple[int, int] | None = None

    def rounds_float32_products(self) -> bool:
        """Whether the process has turned on TF32, which keeps as many bits as float16."""
        return torch.backends.cuda.matmul.fp32_precision == "tf32"

    def active(self) -> AbstractContextManager[object]:
        """Triton launches on the thread's current device."""
        return torch.cuda.device(self.device)

    def pinned(self, tensor: Tensor) -> Tensor:
        """PyTorch does not hand this memory out again while a copy from it is under way."""
        return tensor.pin_memory()

    def fence(self) -> Callable[[], None]:
        """A function that waits for the work queued so far, and for nothing queued later."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """A replay of the function's kernels. Graphs run one at a time, so they share their temporary memory."""
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        graph, stream = torch.cuda.CUDAGraph(), _capture_stream(self.device)
        with _whole_device:
            torch.cuda.synchronize(self.device)
            with torch.cuda.stream(stream):
                function()  # Compiles the kernels and lets cuBLAS set up, neither of which a capture allows.
            with torch.cuda.graph(graph, self._graph_pool, stream, capture_error_mode="thread_local"):  # type: ignore[arg-type]
                function()
        return graph.replay

    def peak_memory(self, function: Callable[[], object]) -> int:
        """The bytes that the function needs while it runs."""
        self.release()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        function()
        self.fence()()
        return torch.cuda.max_memory_reserved(self.device) - before

    def free_memory(self) -> int:
        self.release()
        return torch.cuda.mem_get_info(self.device)[0]

    def release(self) -> None:
        """Gives the driver back the memory of all tensors that are gone."""
        with _whole_device:
            torch.cuda.synchronize(self.device)
            gc.collect()
            torch.cuda.empty_cache()

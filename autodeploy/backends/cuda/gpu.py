"""Every call to CUDA itself. The rest of the backend runs on any device, so tests can put a fake `Gpu` here."""

import gc
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cached_property

import torch
from torch import Tensor

_STREAMS_IN_POOL = 32  # PyTorch hands them out in turn, again and again.
_device_sync_lock = threading.RLock()  # A wait for the whole device would break a capture on another thread.
_taken_streams: set[torch.cuda.Stream] = set()
_free_streams: list[torch.cuda.Stream] = []


def _take_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns a stream that no other `Gpu` captures on.

    cuBLAS has a workspace for each stream. PyTorch 2.13 frees it with any graph of that stream, although others may
    still point to it. Earlier releases never free it, so old streams are used again.
    """
    for stream in _free_streams:
        if stream.device == device:
            _free_streams.remove(stream)
            return stream
    for _ in range(_STREAMS_IN_POOL):
        stream = torch.cuda.Stream(device)
        if stream not in _taken_streams:
            _taken_streams.add(stream)
            return stream
    raise RuntimeError(f"other LLMs of this process hold all {_STREAMS_IN_POOL} streams")


class Gpu:
    """One CUDA device: its properties, its memory, and the capture of CUDA graphs on it.

    Args:
        device: The device's name, such as "cuda:1". Plain "cuda" is the thread's current device.
    """

    def __init__(self, device: str) -> None:
        index = torch.device(device).index
        if index is None:
            index = torch.cuda.current_device()
        self.device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(self.device)
        self.multiprocessors = properties.multi_processor_count
        self.has_bfloat16 = properties.major >= 8
        self.capability = properties.major, properties.minor
        # The bytes that one thread block may ask for.
        self.shared_memory: int = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self._graph_pool: tuple[int, int] | None = None

    def uses_tf32(self) -> bool:
        """Whether the process has turned on TF32 for float32 matmuls. TF32 keeps as many bits as float16."""
        return torch.backends.cuda.matmul.fp32_precision == "tf32"

    def active(self) -> AbstractContextManager[object]:
        """A context in which this is the thread's current device, which is the one that Triton launches on."""
        return torch.cuda.device(self.device)

    def pinned(self, tensor: Tensor) -> Tensor:
        """The tensor in pinned host memory, which PyTorch does not hand out again while a copy is under way."""
        return tensor.pin_memory()

    def pinned_buffer(self, num_bytes: int) -> Tensor:
        """Allocates pinned host memory. `pinned` returns views of it as they are, with no copy."""
        return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)

    def fence(self) -> Callable[[], None]:
        """Returns a function that waits for the work queued so far, and for nothing queued later."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    @cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        stream = _take_stream(self.device)
        weakref.finalize(self, _free_streams.append, stream)
        return stream

    def warm_up(self, function: Callable[[], object]) -> None:
        """Runs a function whose result nobody wants, so that its kernels are compiled."""
        function()

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Captures a function's kernels in a CUDA graph. Graphs run one at a time, so they share one memory pool.

        Args:
            function: It is called twice: once to warm up, and once under capture.

        Returns:
            A function that replays the graph.
        """
        if self._graph_pool is None:
            self._graph_pool = torch.cuda.graph_pool_handle()
        pool = self._graph_pool
        graph = torch.cuda.CUDAGraph()
        with _device_sync_lock:
            torch.cuda.synchronize(self.device)
            # `torch.cuda.graph` would leave the thread on this stream after a failure, and hide the first error.
            with torch.cuda.stream(self._capture_stream):
                function()  # Compiles the kernels and lets cuBLAS set up, neither of which a capture allows.
                torch.cuda.synchronize(self.device)
                torch.cuda.empty_cache()  # The graph's own pool cannot take what that run has left.
                try:
                    graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
                    function()
                    graph.capture_end()
                except BaseException:
                    self._abort_capture(graph, pool)
                    raise
        return graph.replay

    def _abort_capture(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        """Ends a capture that has failed. Where CUDA has given it up, PyTorch 2.11 leaves that half done."""
        self._graph_pool = None
        with suppress(RuntimeError):
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        with suppress(RuntimeError):  # The first call raises if the allocator has been told already.
            torch._C._cuda_endAllocateToPool(self.device.index, pool)
            torch._C._cuda_releasePool(self.device.index, pool)
        with suppress(RuntimeError):  # Only a capture that ends well takes the random generator out of capture mode.
            other = torch.cuda.CUDAGraph()
            other.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self.device)
            other.capture_end()

    def peak_memory(self, function: Callable[[], object]) -> int:
        """Runs a function, and returns the bytes of device memory that it needed at its peak."""
        self.release()
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_reserved(self.device)
        function()
        self.fence()()
        return torch.cuda.max_memory_reserved(self.device) - before

    def total_memory(self) -> int:
        """The bytes of device memory, free or not."""
        return torch.cuda.mem_get_info(self.device)[1]

    def free_memory(self) -> int:
        """The bytes of device memory that are free, once PyTorch has given back what it only caches."""
        self.release()
        return torch.cuda.mem_get_info(self.device)[0]

    def release(self) -> None:
        """Gives the CUDA driver back the memory of all tensors that are gone."""
        self._graph_pool = None  # PyTorch refuses a pool again once all of its graphs are gone.
        with _device_sync_lock:
            torch.cuda.synchronize(self.device)
            gc.collect()
            torch.cuda.empty_cache()

"""Maps memory in huge pages, where the system has them."""

import ctypes
import mmap
from contextlib import suppress

_MAP_FIXED = 0x10


def zeroed_pages(num_bytes: int) -> mmap.mmap:
    """Returns new memory. The system commits a page when it is first touched."""
    return in_huge_pages(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def in_huge_pages(mapping: mmap.mmap) -> mmap.mmap:
    """Asks for huge pages for a mapping, and returns it."""
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def discard_pages(address: int, num_bytes: int) -> None:
    """Puts new, zeroed memory in place of the whole pages in this range of a mapping, which may be of a file.

    The old pages go back to the system, and pointers into the range stay valid.
    """
    start = address + -address % mmap.PAGESIZE
    size = (address + num_bytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if size <= 0:
        return
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    pages = ctypes.c_void_p(start), ctypes.c_size_t(size)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if libc.mmap(*pages, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_int64(0)) != start:
        raise OSError(ctypes.get_errno(), "Mapping new pages has failed")
    if hasattr(mmap, "MADV_HUGEPAGE"):
        libc.madvise(*pages, mmap.MADV_HUGEPAGE)

"""Maps memory in huge pages, where the system has them."""

import mmap
from contextlib import suppress


def zeroed_pages(num_bytes: int) -> mmap.mmap:
    """Returns new memory. The system commits a page when it is first touched."""
    return in_huge_pages(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))


def in_huge_pages(mapping: mmap.mmap) -> mmap.mmap:
    """Asks for huge pages for a mapping, and returns it."""
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping

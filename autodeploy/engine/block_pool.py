"""Which pages of the KV cache are in use, and which hold a prefix that a later request may want."""

from collections import OrderedDict
from collections.abc import Sequence


class PagePool:
    """Untouched pages are handed out last but one, lowest first, so that memory is committed only as it is needed."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._owners: list[int] = []  # How many sequences hold each page that was ever handed out.
        self._blank: list[int] = []  # Free, with nothing worth keeping.
        self._idle: OrderedDict[int, None] = OrderedDict()  # Free, but holding a prefix. Least recently used first.
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_pages - len(self._owners) + len(self._blank) + len(self._idle)

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def take(self, shared: list[int], count: int) -> list[int] | None:
        """The shared pages and `count` new ones, or None if there are too few."""
        if count + sum(page in self._idle for page in shared) > self.num_free:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = shared + [self._new_page() for _ in range(count)]
        for page in pages:
            self._owners[page] += 1
        return pages

    def _new_page(self) -> int:
        if self._blank:
            return self._blank.pop()
        if len(self._owners) < self.num_pages:
            self._owners.append(0)
            return len(self._owners) - 1
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offers a full page to other sequences. `key` covers all that shaped its content."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # A prefix is evicted from its end.
            assert self._owners[page] > 0
            self._owners[page] -= 1
            if self._owners[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

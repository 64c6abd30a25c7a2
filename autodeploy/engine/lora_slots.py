"""Which adapter is in which of the program's slots, and which requests wait for one."""

from collections import Counter, OrderedDict

from autodeploy.backends.program import Program
from autodeploy.engine.request import Request


class LoraSlots:
    """An adapter stays until its slot is needed and no request uses it. Requests get their slots in order."""

    def __init__(self, count: int) -> None:
        self.slots: dict[Request, int] = {}
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self._digests = OrderedDict.fromkeys(range(1, count + 1), b"")  # By slot, least recently taken first.
        self._users: Counter[int] = Counter()

    def _slot_for(self, digest: bytes) -> int | None:
        own = (slot for slot, held in self._digests.items() if held == digest)
        return next(own, None) or next((slot for slot in self._digests if not self._users[slot]), None)

    def has_room(self, request: Request) -> bool:
        return not request.adapter or self._slot_for(request.adapter.digest) is not None

    def next_ready(self) -> Request | None:
        first = next(iter(self.waiting), None)
        return first if first and self.has_room(first) else None

    def take(self, request: Request, program: Program) -> None:
        self.waiting.pop(request, None)
        if not request.adapter or request in self.slots:
            return
        slot = self._slot_for(digest := request.adapter.digest)
        assert slot
        if self._digests[slot] != digest:
            self._digests[slot] = b""  # For the case that loading fails halfway.
            program.set_adapter(slot, request.adapter)
        self._digests[slot], self.slots[request] = digest, slot
        self._digests.move_to_end(slot)
        self._users[slot] += 1

    def release(self, request: Request) -> None:
        self.waiting.pop(request, None)
        if slot := self.slots.pop(request, None):
            self._users[slot] -= 1

    def release_all(self) -> None:
        self.slots.clear()
        self._users.clear()

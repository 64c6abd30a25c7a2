"""Which LoRA adapter is in which of the program's slots, and which requests wait for one."""

from collections import Counter, OrderedDict

from autodeploy.backends.program import Program
from autodeploy.engine.request import Request

_EMPTY = b""  # The digest of a slot that holds no adapter.


class LoraSlots:
    """The allocator of the program's adapter slots. They count from 1, because 0 is the model without an adapter.

    An adapter stays loaded until its slot is needed and no request uses it. Requests get their slots in order.
    """

    def __init__(self, program: Program, num_slots: int) -> None:
        self._program = program
        self.slots: dict[Request, int] = {}
        self._waiting: OrderedDict[Request, None] = OrderedDict()
        # The adapter in each slot, least recently acquired first.
        self._digests = OrderedDict.fromkeys(range(1, num_slots + 1), _EMPTY)
        self._num_users: Counter[int] = Counter()

    def wait_for_slot(self, request: Request) -> None:
        """Queues a request for `next_ready`."""
        self._waiting[request] = None

    def next_ready(self) -> Request | None:
        """Returns the oldest waiting request, if it can have a slot now."""
        oldest = next(iter(self._waiting), None)
        if oldest and self.has_room(oldest):
            return oldest
        return None

    def has_room(self, request: Request) -> bool:
        return not request.adapter or self._find_slot(request.adapter.digest) is not None

    def acquire(self, request: Request) -> None:
        """Gives a slot to a request for which `has_room` holds, and loads its adapter unless the slot has it."""
        self._waiting.pop(request, None)
        adapter = request.adapter
        if not adapter or request in self.slots:
            return
        slot = self._find_slot(adapter.digest)
        assert slot
        if self._digests[slot] != adapter.digest:
            self._digests[slot] = _EMPTY  # In case loading fails halfway.
            self._program.set_adapter(slot, adapter)
            self._digests[slot] = adapter.digest
        self._digests.move_to_end(slot)
        self.slots[request] = slot
        self._num_users[slot] += 1

    def release(self, request: Request) -> None:
        """Gives back a request's slot, or takes it out of the queue."""
        self._waiting.pop(request, None)
        slot = self.slots.pop(request, None)
        if slot:
            self._num_users[slot] -= 1

    def release_all(self) -> None:
        self.slots.clear()
        self._num_users.clear()

    def _find_slot(self, digest: bytes) -> int | None:
        """Returns the slot that holds this adapter, or else the least recently acquired one that is not in use."""
        for slot, loaded in self._digests.items():
            if loaded == digest:
                return slot
        for slot in self._digests:
            if not self._num_users[slot]:
                return slot
        return None

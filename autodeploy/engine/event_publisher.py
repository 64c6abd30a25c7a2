"""Sends batches of KV events over ZeroMQ, in vLLM's wire format."""

import threading
import time
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any

from autodeploy.config.kv_events import KvEventsConfig
from autodeploy.errors import OptionError

_END_OF_REPLAY = (-1).to_bytes(8, signed=True)
_LINGER_MS = 200  # For the last batches to leave.


class EventPublisher:
    """A PUB socket, which never blocks, and a thread that replays recent batches to those who ask.

    A message has three frames: the topic, the batch's number in 8 bytes, and the batch in MessagePack.

    Raises:
        OptionError: If the libraries are missing, or an endpoint cannot be used.
    """

    def __init__(self, config: KvEventsConfig) -> None:
        try:
            import msgpack
            import zmq
        except ImportError:
            raise OptionError('kv_events_config needs ZeroMQ: pip install "autodeploy[kv-events]".') from None
        self._pack = msgpack.packb
        self._topic = config.topic.encode()
        self._numbers = count()
        self._recent = deque[tuple[bytes, bytes]](maxlen=config.buffer_steps if config.replay_endpoint else 0)
        self._context = zmq.Context()
        self._context.setsockopt(zmq.LINGER, _LINGER_MS)
        self._context.setsockopt(zmq.SNDHWM, max(config.hwm, config.buffer_steps + 1))
        self._socket = self._context.socket(zmq.PUB)
        self._socket.setsockopt(zmq.SNDHWM, config.hwm)
        endpoint = config.endpoint
        assert endpoint
        binds = any(mark in endpoint for mark in ("*", "::", "ipc://")) if config.bind is None else config.bind
        try:
            (self._socket.bind if binds else self._socket.connect)(endpoint)
            if config.replay_endpoint:
                router = self._context.socket(zmq.ROUTER)
                router.bind(config.replay_endpoint)
                threading.Thread(target=self._replay, args=(router,), name="kv-event-replay", daemon=True).start()
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise OptionError(f"kv_events_config: {error}. Choose another endpoint.") from None

    def publish(self, events: list[dict[str, Any]]) -> None:
        number = next(self._numbers).to_bytes(8)
        batch = self._pack([time.time(), events, 0])  # The last is the data-parallel rank.
        self._recent.append((number, batch))
        self._socket.send_multipart([self._topic, number, batch])

    def close(self) -> None:
        self._socket.close()
        self._context.term()

    def _replay(self, router: Any) -> None:
        """Answers a batch's number with that batch and all later ones, until `close`."""
        import zmq

        with router, suppress(zmq.ContextTerminated):
            while True:
                client, *_, first = router.recv_multipart()
                for number, batch in self._recent.copy():
                    if number >= first:
                        router.send_multipart([client, b"", self._topic, number, batch])
                router.send_multipart([client, b"", b"", _END_OF_REPLAY, b""])

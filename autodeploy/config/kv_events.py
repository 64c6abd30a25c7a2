"""The option `kv_events_config`."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

_Endpoint = Annotated[str, Field(pattern=r"^(tcp|ipc)://.+")]


class KvEventsConfig(BaseModel):
    """Where the changes of the prefix cache are published. The fields are vLLM's, except for `bind`.

    Args:
        enable_kv_cache_events: Whether they are. They hold the tokens of prompts and answers.
        publisher: The only one is "zmq".
        endpoint: The address of the PUB socket.
        bind: Whether to listen at `endpoint`, instead of connecting to it. By default, as in vLLM, that is done for
            ipc://, and for an address with "*" or "::".
        replay_endpoint: The address of a ROUTER socket, at which a subscriber can ask for batches that it has missed.
        buffer_steps: How many batches are kept for that.
        hwm: How many batches may wait for one subscriber. It misses further ones.
        topic: The first frame of each message.
    """

    model_config = ConfigDict(extra="forbid")

    enable_kv_cache_events: bool = False
    publisher: Literal["zmq"] = "zmq"
    endpoint: _Endpoint | None = None
    bind: bool | None = None
    replay_endpoint: _Endpoint | None = None
    buffer_steps: PositiveInt = 10_000
    hwm: Annotated[int, Field(gt=0, lt=2**31)] = 100_000
    topic: str = ""

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        if self.enable_kv_cache_events and not self.endpoint:
            raise ValueError("it needs an endpoint, such as tcp://*:5557. Whoever can reach that can read the prompts")
        if self.endpoint and "enable_kv_cache_events" not in self.model_fields_set:
            raise ValueError("its endpoint does nothing without enable_kv_cache_events: true")
        return self

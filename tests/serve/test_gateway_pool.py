"""When the pool loads and unloads models. Their processes are stand-ins that share a machine of 100 bytes."""

import asyncio
import functools
from pathlib import Path
from types import SimpleNamespace

import pytest

from autodeploy.serve.errors import ApiError
from autodeploy.serve.gateway import pool as pool_module
from autodeploy.serve.gateway.messages import Failed
from autodeploy.serve.gateway.model_process import Memory
from autodeploy.serve.gateway.pool import ModelPool
from autodeploy.serve.gateway.spec import ModelSpec, PoolLimits
from autodeploy.serve.settings import ServerSettings


class Machine:
    """Runs the stand-ins. A model's name is a letter and its size, and one named `x...` has a damaged checkpoint."""

    def __init__(self):
        self.now = 1000.0
        self.running = {}
        self.starts = []
        self.taken = 0  # By other programs.
        self.maps_weights = False

    def free(self):
        return 100 - self.taken - sum(process.size for process in self.running.values())

    def available(self):
        return 100 - self.taken if self.maps_weights else self.free()

    async def start(self, message):
        self.starts.append(message.spec.name)
        return Process(self, message.spec.name)


class Process:
    pid = 0
    ready = None

    def __init__(self, machine, name):
        self.machine, self.name, self.size = machine, name, int(name[1:])
        self.ended = asyncio.Event()

    async def load(self):
        await asyncio.sleep(0)
        if self.name[0] == "x" or self.size > self.machine.available():
            return Failed("It is damaged." if self.name[0] == "x" else "It is too large.", self.name[0] != "x")
        self.machine.running[self.name] = self
        return None

    def memory(self):
        return Memory(self.size, self.size * self.machine.maps_weights)

    async def wait(self):
        await self.ended.wait()
        return "It has died."

    async def stop(self):
        await asyncio.sleep(0)
        if self.machine.running.get(self.name) is self:
            del self.machine.running[self.name]
        self.ended.set()


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(pool_module, "ModelProcess", machine)
    monkeypatch.setattr(pool_module, "available_memory", machine.available)
    monkeypatch.setattr(pool_module, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.setattr(pool_module, "_POLL_SECONDS", 0)
    return machine


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def pool_of(*names, kept=(), **limits):
    settings = ServerSettings(max_queued_requests=1)
    specs = [
        ModelSpec(name=name, make_llm=None, settings=settings, idle_seconds=None if name in kept else 100)
        for name in names
    ]
    return ModelPool(specs, PoolLimits(**limits), Path("unused"), None)


async def settle(pool):
    for _ in range(30):
        pool.tend()
        await asyncio.sleep(0)


async def ask(machine, pool, *names):
    for name in names:
        async with pool.use(pool.models[name]):
            assert name in machine.running
            machine.now += 1


@on_a_loop
async def test_a_model_leaves_when_idle_unless_it_is_kept_or_in_use(machine):
    pool = pool_of("a10", "b10", "c10", "d10", kept=["c10"])
    await ask(machine, pool, "a10")
    async with pool.use(pool.models["b10"]):
        machine.now += 99
        await settle(pool)
        assert machine.running.keys() == {"a10", "b10", "c10"}
        machine.now += 1000
        await settle(pool)
    await settle(pool)
    assert machine.running.keys() == {"b10", "c10"}


@on_a_loop
async def test_the_least_recently_used_makes_room_and_then_all_do(machine):
    pool = pool_of("a25", "b25", "c25", "d40", "e85")
    await ask(machine, pool, "a25", "b25", "c25", "a25", "d40")
    assert machine.running.keys() == {"a25", "c25", "d40"}
    await ask(machine, pool, "e85")
    assert machine.starts.count("e85") == 3


@pytest.mark.parametrize(("names", "limits"), [(("a60", "b60"), {}), (("a1", "b1"), {"max_models": 1})])
@on_a_loop
async def test_a_load_waits_for_a_busy_model_but_not_for_ever(machine, names, limits):
    first, second = names
    pool = pool_of(*names, **limits)
    async with pool.use(pool.models[first]):
        waiting = asyncio.create_task(ask(machine, pool, second))
        await settle(pool)
        assert machine.running.keys() == {first}
    await waiting
    async with pool.use(pool.models[second]):
        waiting = asyncio.create_task(ask(machine, pool, first))
        await settle(pool)
        machine.now += 61
        with pytest.raises(ApiError, match=r"too large|--max_loaded_models"):
            await waiting
        assert machine.running.keys() == {second}


@pytest.mark.parametrize("maps_weights", [False, True])
@on_a_loop
async def test_idle_models_leave_while_other_programs_need_the_memory(machine, maps_weights):
    machine.maps_weights = maps_weights
    pool = pool_of("a20", "b20", "c20")
    await ask(machine, pool, "a20", "b20", "c20")
    await settle(pool)
    assert len(machine.running) == 3
    machine.taken = 38
    await settle(pool)
    assert machine.running.keys() == {"b20", "c20"}
    machine.taken = 80
    await settle(pool)
    assert machine.running.keys() == {"c20"}


@on_a_loop
async def test_a_model_that_fails_is_tried_less_and_less_often_and_evicts_nobody(machine):
    pool = pool_of("a10", "x10")
    await ask(machine, pool, "a10")
    for _ in range(40):
        with pytest.raises(ApiError, match="It is damaged") as caught:
            await ask(machine, pool, "x10")
        machine.now += 1
    assert machine.starts == ["a10", *["x10"] * 4]  # After 0, 5, 15 and 35 s.
    assert (caught.value.status, caught.value.headers["Retry-After"]) == (503, "36")
    assert machine.running.keys() == {"a10"}


@on_a_loop
async def test_a_kept_model_restarts_at_once_after_its_first_crash_and_later_after_the_next(machine):
    pool = pool_of("a10", kept=["a10"])
    for num_starts in (1, 2):
        await settle(pool)
        assert len(machine.starts) == num_starts
        await machine.running["a10"].stop()
    await settle(pool)
    assert pool.models["a10"].status == "failed"
    machine.now += 5
    await settle(pool)
    assert pool.models["a10"].status == "loaded"


@on_a_loop
async def test_those_who_wait_share_one_load_and_are_limited(machine):
    pool = pool_of("a10")
    first, second, third = [asyncio.create_task(ask(machine, pool, "a10")) for _ in range(3)]
    with pytest.raises(ApiError, match="queue is full"):
        await third
    first.cancel()
    await second
    assert machine.starts == ["a10"]
    assert pool.models["a10"].num_requests == 0

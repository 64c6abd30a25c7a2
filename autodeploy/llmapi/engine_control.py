"""Updates an LLM's weights, puts it to sleep and wakes it up. It knows what state that leaves the engines in."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from autodeploy.engine.commands import (
    AttachPlan,
    Command,
    LoadVisionEncoder,
    RefuseRequests,
    ResetPrefixCache,
    Sleep,
    WakeUp,
    WriteWeights,
)
from autodeploy.errors import CheckpointError, OptionError
from autodeploy.executor.base import GenerationExecutor
from autodeploy.executor.local import ENGINE_THREAD
from autodeploy.utils.fork import OwningProcess
from autodeploy.utils.heap import trim_heap

if TYPE_CHECKING:
    from autodeploy.loader.weight_catalog import Group, Weight, WeightCatalog
    from autodeploy.loader.weight_update import NamedTensors

T = TypeVar("T")

_TAGS = ("weights", "kv_cache")
_COMMAND_BYTES = 2**29  # A command is one message to a replica, which is copied on its way.
_ASLEEP = "The LLM is asleep. Call wake_up first."


class EngineControl:
    """Turns the calls of a training loop into commands for the engines, which run them once their requests have ended.

    Weights that are fused can only be written together. When an update has some of a group, the others come from an
    earlier update, of which a copy is kept for that, or else from the checkpoint.

    Args:
        executor: Runs the commands on all replicas.
        open_catalog: Describes the model's weights. It imports PyTorch, so it is called only when they are needed.
        needs_plan: Whether the program was restored from a snapshot.

    Attributes:
        updated: The weights that are no longer the checkpoint's.
        refusal: Why requests fail now, or None if they are served.
    """

    def __init__(
        self, executor: GenerationExecutor, open_catalog: Callable[[], WeightCatalog], needs_plan: bool
    ) -> None:
        self.updated: set[str] = set()
        self.refusal: str | None = None
        self._executor = executor
        self._open_catalog = open_catalog
        self._needs_plan = needs_plan
        self._catalog: WeightCatalog | None = None
        self._asleep: set[str] = set()  # Tags.
        self._kept: dict[str, Weight] = {}  # The updated weights that are in a group with others.
        self._kept_for_encoder: dict[str, Weight] = {}  # Those of the vision encoder, which stays loaded in a sleep.
        self._discarded: set[Group] = set()  # By a sleep at level 2, and not written since.
        self._process = OwningProcess()
        self._lock = threading.Lock()

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def update_weights(self, named_tensors: NamedTensors) -> None:
        from autodeploy.loader.weight_update import stage_update

        catalog = self._call(self._get_catalog)
        weights = stage_update(catalog, named_tensors)  # Here, where a generator's collectives and streams belong.
        self._call(partial(self._update, catalog, weights))

    def sleep(self, level: int) -> None:
        if isinstance(level, bool) or level not in (1, 2):
            raise OptionError(f"level must be 1, which keeps the weights, or 2, which frees them, not {level!r}.")
        self._call(partial(self._sleep, keeps_weights=level == 1))

    def wake_up(self, tags: Collection[str] | None) -> None:
        if tags is None:
            tags = _TAGS
        if isinstance(tags, str) or not tags or any(tag not in _TAGS for tag in tags):
            raise OptionError(f"tags must be a list of 'weights', 'kv_cache' or both, not {tags!r:.200}.")
        self._call(partial(self._wake_up, set(tags)))

    def reset_prefix_cache(self) -> None:
        self._call(lambda: self._run(ResetPrefixCache()))

    def close(self) -> None:
        """Frees the copies of weights."""
        self._kept = {}
        self._kept_for_encoder = {}
        self._catalog = None

    def _call(self, function: Callable[[], T]) -> T:
        """Calls a function on a thread of its own, one at a time. Ctrl-C thus cannot leave it half done."""
        self._process.check()
        if threading.current_thread().name == ENGINE_THREAD:
            raise RuntimeError("This waits for all requests to end, so a request's own callback cannot call it.")
        result: Future[T] = Future()

        def call() -> None:
            with self._lock:
                try:
                    result.set_result(function())
                except BaseException as error:
                    result.set_exception(error)

        threading.Thread(target=call, name="autodeploy-control", daemon=True).start()
        return result.result()

    def _run(self, *commands: Command) -> None:
        wait = self._executor.run_when_idle(commands)
        wait()

    def _get_catalog(self) -> WeightCatalog:
        if self._catalog is None:
            catalog = self._open_catalog()
            if self._needs_plan:
                self._run(AttachPlan(catalog.plans[0]))
            self._catalog = catalog
        return self._catalog

    def _update(self, catalog: WeightCatalog, given: dict[str, Weight]) -> None:
        from autodeploy.loader.weight_update import encoder_weights

        weights = {name: weight for name, weight in given.items() if name in catalog.groups}
        known = self._kept | weights
        groups = dict.fromkeys(catalog.groups[name] for name in weights)
        complete = [group for group in groups if self._can_write(group, known)]
        try:
            writes: list[Command] = list(_write_commands(catalog, complete, known))
            encoder = encoder_weights(catalog, self._kept_for_encoder, given)
        except CheckpointError as error:
            raise CheckpointError(
                "The update lacks weights that are fused or loaded with some that it has, and they cannot be read:"
                f" {error} An update with all weights needs no checkpoint."
            ) from error
        if "weights" in self._asleep:
            self._run(WakeUp(with_cache=False))
        if encoder:
            writes.append(LoadVisionEncoder(encoder))
            self._kept_for_encoder |= {name: weight for name, weight in given.items() if name in encoder}
        self.updated.update(weights, self._kept_for_encoder)
        self._kept |= {name: weight for name, weight in weights.items() if len(catalog.groups[name]) > 1}
        self._discarded.difference_update(complete)
        self._run_and_admit(*writes, ResetPrefixCache())

    def _can_write(self, group: Group, known: Collection[str]) -> bool:
        return all(name in known or name not in self.updated for name in group)

    def _sleep(self, keeps_weights: bool) -> None:
        catalog = self._catalog if keeps_weights else self._get_catalog()
        wait = self._executor.run_when_idle([RefuseRequests(_ASLEEP), ResetPrefixCache(), Sleep(keeps_weights)])
        self.refusal = _ASLEEP  # A request that comes while the open ones finish would only wait to be refused.
        wait()
        self._asleep = set(_TAGS)
        if catalog:
            if not keeps_weights:
                self._discarded = set(catalog.groups.values())
                self._kept = {}
            catalog.release()
        trim_heap()

    def _wake_up(self, tags: set[str]) -> None:
        if not self._asleep:
            return
        still_asleep = self._asleep - tags
        if "weights" not in still_asleep:  # Setting the cache up runs the model, so that waits for the weights.
            self._run(WakeUp(with_cache=not still_asleep))
        if not still_asleep and self._catalog:
            self._restore(self._catalog)
        self._asleep = still_asleep
        self._run_and_admit()

    def _restore(self, catalog: WeightCatalog) -> None:
        """Reads again the discarded weights that were never updated, if the checkpoint still has them."""
        in_order = dict.fromkeys(catalog.groups.values())
        groups = [group for group in in_order if group in self._discarded and self._can_write(group, self._kept)]
        with suppress(CheckpointError):
            for command in _write_commands(catalog, groups, self._kept):
                self._run(command)
                self._discarded -= {catalog.groups[name] for name in command.weights}
        if groups:
            catalog.release()

    def _run_and_admit(self, *commands: Command) -> None:
        """Runs the commands, after which the engines take requests if they are awake and have all their weights."""
        refusal = None
        if self._asleep:
            refusal = _ASLEEP
        elif self._discarded:
            refusal = _lost_weights(name for group in self._discarded for name in group - self._kept.keys())
        self._run(*commands, RefuseRequests(refusal))
        self.refusal = refusal


def _write_commands(catalog: WeightCatalog, groups: list[Group], known: dict[str, Weight]) -> Iterator[WriteWeights]:
    """Yields commands that write whole groups. The weights that are not known are read from the checkpoint."""
    weights: dict[str, Weight] = {}
    for group in groups:
        weights |= {name: known[name] for name in group if name in known}
        if unknown := [name for name in group if name not in known]:
            weights |= catalog.read(unknown)
        if group is groups[-1] or sum(weight.nbytes for weight in weights.values()) >= _COMMAND_BYTES:
            yield WriteWeights(weights)
            weights = {}


def _lost_weights(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    rest = f" and {len(others)} more" if others else ""
    return f"A sleep at level 2 has freed {first}{rest}, which the checkpoint cannot restore. Call update_weights."

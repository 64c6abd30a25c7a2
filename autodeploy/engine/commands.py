"""What a training loop asks of an engine between two rollouts. An executor runs these while no request is open."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from autodeploy.errors import NotEnoughMemoryError, is_out_of_memory
from autodeploy.store.cache import wait_for_writers

if TYPE_CHECKING:
    from torch import Tensor

    from autodeploy.engine.core import Engine
    from autodeploy.plan import Plan
    from autodeploy.quantization.quantized_weight import QuantizedWeight


@dataclass
class ResetPrefixCache:
    """Forgets the cached blocks of the KV cache, and the cached recurrent states."""

    def run(self, engine: Engine) -> None:
        engine.scheduler.reset_prefix_cache()
        engine.publish_kv_events()


@dataclass
class WriteWeights:
    """Overwrites weights. With each come all others that share a constant with it, as they are served."""

    weights: dict[str, Tensor | QuantizedWeight]

    def run(self, engine: Engine) -> None:
        wait_for_writers()  # They read the program's memory, and store it under the checkpoint's key.
        engine.program.write_weights(list(self.weights), self._read)

    def _read(self, name: str, part: tuple[int, int, int] | None = None) -> Tensor | QuantizedWeight:
        weight = self.weights[name]
        if part is None:
            return weight
        dim, start, stop = part
        return weight.narrow(dim, start, stop - start)  # type: ignore[union-attr]


@dataclass
class LoadVisionEncoder:
    """Loads the vision encoder of graph mode again, from all of its weights."""

    weights: dict[str, Tensor]

    def run(self, engine: Engine) -> None:
        assert engine.runner.vision_encoder
        engine.runner.vision_encoder.replace_weights(self.weights.__getitem__)


@dataclass
class Sleep:
    """Frees the KV cache and the states. The weights move to the host, or are freed too."""

    keeps_weights: bool

    def run(self, engine: Engine) -> None:
        if not self.keeps_weights:
            wait_for_writers()
        engine.program.sleep(self.keeps_weights)


@dataclass
class WakeUp:
    """Gives the weights their memory on the device again, and the KV cache too if that is asked for."""

    with_cache: bool

    def run(self, engine: Engine) -> None:
        try:
            engine.program.wake_up(self.with_cache)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise WakeUpError("Memory ran out while waking up. Free some, and try again.") from None


class WakeUpError(NotEnoughMemoryError):
    """The engine is still asleep. Any other error of a command stops it, since its weights may be half written."""


@dataclass
class RefuseRequests:
    """Has later requests fail for this reason. With None, they are served again."""

    reason: str | None

    def run(self, engine: Engine) -> None:
        engine.refusal = self.reason


@dataclass
class AttachPlan:
    """Gives a program that was restored from a snapshot its plan, without which it cannot find its weights."""

    plan: Plan

    def run(self, engine: Engine) -> None:
        engine.program.attach_plan(self.plan)  # type: ignore[attr-defined]


Command = ResetPrefixCache | WriteWeights | LoadVisionEncoder | Sleep | WakeUp | RefuseRequests | AttachPlan

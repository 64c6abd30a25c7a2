"""A rank that runs its part of a model at the driver's commands. `tp_group.py` is the driver's side."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autodeploy.backends.program import Program
from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.control import ControlClient
from autodeploy.errors import describe
from autodeploy.factories import OpenModel
from autodeploy.factories.base import Part
from autodeploy.ops.collective import Communicator
from autodeploy.plan import Plan
from autodeploy.platforms import Platform, choose_platform
from autodeploy.quantization.quantized_weight import QuantizedWeight
from autodeploy.worker import transport_setup
from autodeploy.worker.tp_group import load_rank, share_sampled

if TYPE_CHECKING:
    from autodeploy.backends.cuda.reference.baselines import Baselines

_BETWEEN_STEPS_SECONDS = 0.002  # The driver samples meanwhile. A core that has slept would hold up the next step.


class Worker:
    """It has a method for each order. It never sees the model's code run, a request or a token that it must choose."""

    def __init__(self, orders: ControlClient) -> None:
        self._orders = orders
        self._model: OpenModel | None = None
        self._kinds: dict[str, str] = {}
        self._rounding: torch.dtype | None = None
        self._target: Platform | None = None
        self._communicator: Communicator | None = None
        self._program: Program | None = None
        self._baselines: Baselines | None = None

    @torch.no_grad()
    def serve(self) -> None:
        """Until the driver hangs up."""
        in_step = (self.connect, self.forward, self.profile, self.set_adapter)
        verifying = (self.run_baseline, self.is_exact, self.record_choices, self.drop_baselines)
        by_name = {x.__name__: x for x in (self.open, self.load, self.measure, self.allocate, *verifying, *in_step)}
        handler = None
        try:
            for order in self._orders:
                (handler := by_name[order["order"]])(order)
        except Exception as error:
            self._orders.report(error, ends_job=handler in in_step)
            if self._communicator:  # Its device may be waiting for a collective that cannot end now.
                self._communicator.abort()
        finally:
            program = self._program
            self._program = None
            self._baselines = None
            self._model = None
            if program:
                program.close()
            if self._communicator:
                self._communicator.close()
            del program
            if self._target:
                self._target.release()

    def open(self, order: dict[str, Any]) -> None:
        self._place = order["place"]
        fault = None
        target = self._target = choose_platform(LlmArgs.from_data(order["args"]), order["dtype"], {}, self._place)
        torch.set_num_threads(target.num_threads)
        try:
            if order["source"]:
                factory = LlmArgs.from_data(order["source"]).create_factory()
                factory.prefetch_checkpoint()
                self._model = factory.open_model()
        except Exception as error:  # The files may lie on the driver's host alone, or its script has added the type.
            fault = describe(error)
        self._orders.answer({"free_bytes": target.free_memory(), "has_kernels": bool(target.library), "fault": fault})

    def connect(self, order: dict[str, Any]) -> None:
        assert self._target
        self._communicator = transport_setup.connect_worker(self._orders, order, self._target)
        self._orders.on_loss = self._communicator.abort

    def _read(self, name: str, part: Part | None = None) -> Tensor | QuantizedWeight:
        """What the driver has quantized comes from there, so that all have the same codes."""
        model = self._model
        if model is None or (name in self._kinds and name not in model.kinds):
            self._orders.note((name, part))
            return self._orders.link.receive()
        self._orders.note(None)  # It shows that loading goes on.
        if name in self._kinds:
            return model.read_coded(name)
        weight = model.read(name, part)
        return weight.to(self._rounding) if self._rounding and weight.is_floating_point() else weight

    def load(self, order: dict[str, Any]) -> None:
        target = self._target
        plan = Plan.from_data(order["plan"], order["tensors"])
        assert target
        limits = replace(order["limits"], threads=target.num_threads)
        self._kinds = plan.coded
        self._rounding = order["rounding"]
        self._program, self._baselines = load_rank(target, plan, self._read, limits, self._communicator)
        self._model = None
        target.release()
        self._orders.answer(target.rank_report(self._program))

    def measure(self, order: dict[str, Any]) -> None:
        assert self._target
        self._orders.answer(self._target.free_for_cache(self._program))

    def allocate(self, order: dict[str, Any]) -> None:
        assert self._target
        self._target.allocate_cache(self._program, order["block_table"])
        self._orders.answer()

    def run_baseline(self, order: dict[str, Any]) -> None:
        assert self._baselines
        self._baselines.run(*order["run"])
        self._orders.answer()

    def is_exact(self, order: dict[str, Any]) -> None:
        assert self._baselines
        self._orders.answer(self._baselines.is_exact)

    def record_choices(self, order: dict[str, Any]) -> None:
        assert self._baselines
        self._baselines.record_choices(order["steps"])
        self._orders.answer()

    def drop_baselines(self, order: dict[str, Any]) -> None:
        assert self._target
        self._baselines = None
        self._target.release()

    def forward(self, order: dict[str, Any]) -> None:
        assert self._program
        assert self._communicator
        sampled = share_sampled(self._communicator, self._program, order["sampled"]) if order["sampled"] else None
        observer = (lambda *_: None) if order["watched"] else None  # So that all run op by op, or none.
        self._program.forward(order["step"], sampled, exact=order["exact"], observer=observer)
        self._orders.link.linger(_BETWEEN_STEPS_SECONDS)

    def profile(self, order: dict[str, Any]) -> None:
        assert self._program
        self._program.profile(order["step"])

    def set_adapter(self, order: dict[str, Any]) -> None:
        assert self._program
        self._program.set_adapter(order["slot"], order["adapter"])

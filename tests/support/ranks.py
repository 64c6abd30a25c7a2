"""Runs the plans of several ranks as threads of this process."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from autodeploy import LlmArgs
from autodeploy.backends.program import Limits
from autodeploy.graph import pipeline, probe
from autodeploy.graph.export.capture import capture
from autodeploy.ops import Communicator
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan

LIMITS = Limits(probe.NUM_TOKENS, probe.NUM_SEQUENCES, probe.NUM_LOGIT_ROWS, 48, probe.NUM_BLOCKS, 32, torch.float32)


class ThreadCommunicator(Communicator):
    """Collectives between threads, each of which stands for a rank."""

    name = "threads"

    @classmethod
    def group(cls, size):
        barrier = threading.Barrier(size, timeout=120)
        values = [None] * size
        return [cls(rank, barrier, values) for rank in range(size)]

    def __init__(self, rank, barrier, values):
        self.rank = rank
        self.barrier = barrier
        self.values = values

    def _exchange(self, x):
        self.values[self.rank] = x.clone()
        self.barrier.wait()
        values = list(self.values)
        self.barrier.wait()
        return values

    def all_reduce(self, x):
        return torch.stack(self._exchange(x)).sum(0)

    def all_gather(self, x, widths):
        values = self._exchange(x)
        assert [value.shape[1] for value in values] == list(widths)
        return torch.cat(values, dim=1)

    def abort(self):
        self.barrier.abort()


def together(communicators, function):
    """Calls `function(rank)` for all ranks at once. One that fails releases the others."""

    def run(rank):
        try:
            return function(rank)
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            communicators[rank].abort()
            raise

    with ThreadPoolExecutor(len(communicators)) as pool:
        return list(pool.map(run, range(len(communicators))))


def through_json(plan):
    return Plan.from_data(json.loads(json.dumps(plan.to_data())), dict(plan.tensors))


class Captured:
    """A checkpoint, captured once, and what its own code gives for the probe of verification."""

    def __init__(self, folder, **options):
        factory = LlmArgs(model=folder, **options).create_factory()
        factory.prefetch_checkpoint()
        self.model = factory.open_model()
        (info,) = factory.get_export_infos(self.model.module)
        self.plan = capture(self.model.module, info.forward, info.embedding, info.position_axes)
        self.probe = probe.make_probe(factory.vocab_size_padded, LIMITS.max_seq_len, info.position_axes)
        self.expected = probe.run_reference(self.probe, self.model.module, info.forward, self.model.read)

    def split(self, ranks, skip=()):
        return plans_for_ranks(through_json(self.plan), skip, ranks)

    def errors(self, split, make_program, communicators, limits=LIMITS):
        """Each rank's largest error of any logprob. It raises from 1e-3 on."""
        programs = [
            make_program(plan, Constants(plan.tensors, self.model.read, limits.max_seq_len), limits, communicator=own)
            for plan, own in zip(map(through_json, split.plans), communicators, strict=True)
        ]

        def check(rank):
            return probe.verify(self.probe, self.expected, programs[rank].forward, limits.block_size, torch.float32)

        return together(communicators, check)


def plans_for_ranks(plan, skip, ranks):
    matches = pipeline.canonicalize(plan, skip)
    split = pipeline.specialize(plan, skip, ranks)
    split.matches = matches | split.matches
    return split

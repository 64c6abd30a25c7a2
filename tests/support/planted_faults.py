"""Faults that verification must find, planted in a loaded CUDA program: in its plan and constants, or in a kernel."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

from autodeploy import LlmArgs
from autodeploy.graph import probe
from autodeploy.loader.load import load_model
from autodeploy.loader.verification.checks import ModelVerifier
from autodeploy.worker.group_loader import LoadedShards


class Loaded:
    """A loaded model that can be verified many times. It captures no CUDA graph, which would miss a later fault."""

    def __init__(self, model, **options):
        sizes = {"max_num_tokens": 64, "max_batch_size": 4, "max_seq_len": 128}
        args = LlmArgs(model=model, device="cuda", mode="graph", compile_backend="torch-simple", **sizes | options)
        factory = args.create_factory()
        factory.prefetch_checkpoint()
        calls = []
        verify = ModelVerifier.verify

        def record_verify(*args):
            calls.append(partial(verify, *args))
            return 0.0

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(LoadedShards, "drop_baselines", lambda _: None)
            patch.setattr(ModelVerifier, "verify", record_verify)
            loaded_model = load_model(args, factory)
        self.program = loaded_model.program
        self.report = loaded_model.report
        self.graph = loaded_model.source.exported.graph
        self.verify = torch.no_grad()(calls[0])

    def row_errors(self):
        """Returns each scored row's error against the reference, and the fixed tolerance of the program's dtype."""
        expected = self.graph.expected["served"]
        logits = probe.run_program(
            self.graph.probe, partial(self.program.forward, exact=True), self.program.limits.block_size
        )
        errors = (probe.logprobs(logits) - probe.logprobs(expected)).abs().amax(-1)
        return errors, probe.tolerance(expected, self.program.precision)


class Planting:
    """The ways to plant a fault: with `in_plan` in the program's plan or constants, otherwise in a kernel's launch."""

    def __init__(self, program, patch, in_plan):
        self.program = program
        self.patch = patch
        self.in_plan = in_plan

    def nodes(self, op, one_layer=False):
        found = [node for node in self.program.nodes if node.op == op]
        return [found[len(found) // 2]] if one_layer else found

    def setting(self, nodes, name, change):
        """Changes one argument of these nodes."""
        if self.in_plan:
            for node in nodes:
                self.patch.setitem(node.args, name, change(node[name]))
        else:
            self.launch(nodes, lambda run, args: run(args | {name: change(args[name])}))

    def constant(self, node, change):
        self.patch.setitem(self.program.constants, node, change(self.program.constants[node]))

    def launch(self, nodes, faulty):
        """Runs `faulty` in place of the kernel of these nodes. It gets the right kernel and the operands."""
        run_op = self.program.run_op

        def run(_, node, args, **mode):
            right = partial(run_op, node, **mode)
            return faulty(right, args) if node in nodes else right(args)

        self.patch.setattr(type(self.program), "run_op", run)


def rope_base(planting, factor):
    """Multiplies RoPE's base by `factor`, in a model that rotates whole heads and does not interleave them."""
    program = planting.program
    nodes = planting.nodes("write_cache")
    frequencies = nodes[0]["cos"]["frequencies"]  # The sines share this node.
    half = frequencies.width // 2
    wrong = program.constants[frequencies] * factor ** -(torch.arange(half, device=program.device).repeat(2) / half)
    if planting.in_plan:
        planting.constant(frequencies, lambda _: wrong)
    else:
        planting.launch(planting.nodes("sinusoids"), lambda run, args: run(args | {"frequencies": wrong}))


def dropped_norm(planting):
    """One layer's norm divides by 1. With this epsilon and its root in the weight, the input's size does not count."""
    (node,) = planting.nodes("add_norm", one_layer=True)
    if planting.in_plan:
        planting.setting([node], "eps", lambda _: 2.0**40)
        planting.constant(node["weight"], lambda weight: weight * 2**20)
    else:
        planting.launch([node], lambda run, args: run(args | {"eps": 2.0**40, "weight": args["weight"] * 2**20}))


def dropped_norm_weight(planting):
    planting.setting(planting.nodes("add_norm", one_layer=True), "weight", lambda _: None)


def swapped_heads(planting, one_layer):
    """Swaps the first two query heads."""
    size = planting.program.cache_specs[0].key_dim

    def swap(x, dim):
        first, second, rest = x.tensor_split([size, 2 * size], dim)
        return torch.cat([second, first, rest], dim)

    if planting.in_plan:
        for node in planting.nodes("write_cache", one_layer):
            planting.constant(node["query"]["x"]["weight"], partial(swap, dim=0))
    else:
        planting.launch(planting.nodes("paged_attention", one_layer), lambda run, args: swap(run(args), 1))


def wider_window(planting):
    planting.setting(planting.nodes("paged_attention"), "window", lambda window: window + 1)


FAULTS = {
    "RoPE base / 10": partial(rope_base, factor=0.1),
    "RoPE base * 2": partial(rope_base, factor=2),
    "a dropped norm": dropped_norm,
    "a norm's weight dropped": dropped_norm_weight,
    "heads swapped": partial(swapped_heads, one_layer=False),
    "heads swapped in one layer": partial(swapped_heads, one_layer=True),
}


@contextmanager
def planted(fault, program, in_plan):
    """Plants a fault in the program for the duration of the block."""
    with pytest.MonkeyPatch.context() as patch:
        fault(Planting(program, patch, in_plan))
        yield

"""The way of a model: from a factory to a verified program."""

import ctypes
import gc
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import torch

from autodeploy.args import LlmArgs
from autodeploy.backends.program import Limits, Program, cache_bytes_per_token
from autodeploy.engine import sizing
from autodeploy.engine.scheduler import Budget
from autodeploy.engine.targets import Target, choose_target
from autodeploy.errors import DeploymentError, OptionError, suggestion
from autodeploy.factories import ExportInfo, ModelFactory, OpenModel
from autodeploy.graph import passes, verify
from autodeploy.graph.capture import capture
from autodeploy.graph.listing import list_one_layer
from autodeploy.ops.constants import Constants
from autodeploy.plan import Plan
from autodeploy.report import Report

logger = logging.getLogger(__name__)

_tracing = threading.Lock()  # torch.export changes the state of the whole process.


@dataclass
class Deployment:
    args: LlmArgs  # With every size filled in.
    program: Program
    report: Report
    budget: Budget
    num_pages: int
    vocab_size: int  # Ids that a prompt may hold.
    num_logits: int
    position_axes: int
    window: int | None = None  # Pages further back than this many tokens are never read again.


def deploy(args: LlmArgs, factory: ModelFactory) -> Deployment:
    report, skipped = Report(args.model), _skipped_passes(args)
    if config := factory.get_quant_config():
        method = config.get("quant_method")
        raise DeploymentError(f"{args.model!r} is quantized ({method}), which is not supported. Use a float one.")
    with _stage(report, "build"):
        model = factory.open_model()
        (info,) = factory.get_export_infos(model.module)
    target = choose_target(args, model.dtype, factory.get_cache_config_updates())
    args, page_size = target.args, target.args.kv_cache_config.tokens_per_block
    weight_bytes = sum(weight.numel() for weight in model.module.parameters()) * target.held_dtype.itemsize
    sizing.check_weights_fit(args, weight_bytes, target.free_memory(), target.can_hold_narrower)
    sizing.wanted_seq_len(args, info.max_positions)  # Fails before the slow part.

    with _explained(args):
        plan = _make_plan(model, info, skipped, report)
        vocab_size = _vocab_size(plan)
    seq_len = sizing.wanted_seq_len(args, min(filter(None, (info.max_positions, plan.max_positions)), default=None))
    token_bytes = cache_bytes_per_token(plan.caches, target.cache_dtype)
    count_pages = partial(sizing.count_pages, args, seq_len, token_bytes)
    most_pages = count_pages(target.free_memory() - weight_bytes)  # A GPU settles for fewer once it has measured.
    longest = min(seq_len, most_pages * page_size)
    budget = _budget(args, longest, target)
    limits = Limits(
        max_tokens=max(budget.tokens, verify.NUM_TOKENS),
        max_sequences=max(budget.sequences, verify.NUM_SEQUENCES),
        max_logit_rows=max(budget.logit_rows, verify.NUM_LOGIT_ROWS),
        max_seq_len=longest,
        num_pages=max(most_pages, verify.NUM_PAGES),
        page_size=page_size,
        cache_dtype=target.cache_dtype,
        threads=args.num_threads or 1,
    )

    def read(name: str) -> torch.Tensor:
        weight = model.read(name)
        return weight.to(target.weight_dtype) if target.weight_dtype and weight.is_floating_point() else weight

    with torch.no_grad(), ExitStack() as on_failure:
        # The reference goes first, so that its memory is free again before the weights come in.
        with _stage(report, "reference"), _explained(args):
            probe = verify.run_reference(model.module, info.forward, read, vocab_size, longest, info.position_axes)
        _trim_heap()
        with _stage(report, "load"):
            program = target.load(plan, Constants(plan.tensors, read, longest), limits)
        on_failure.callback(program.close)
        with _stage(report, "cache"):
            num_pages = target.settle_cache(program, most_pages, count_pages)
        seq_len = sizing.fit_seq_len(args, seq_len, num_pages * page_size)
        with (
            _stage(report, "verify"),
            sizing.out_of_memory("verifying", "kv_cache_config.free_gpu_memory_fraction"),
            _explained(args),
        ):
            report.max_logprob_error = verify.verify(probe, program.forward, page_size, program.precision)
        on_failure.pop_all()
    _trim_heap()

    report.verified, report.backend, report.kernels = True, target.name, program.kernels
    report.weight_dtype = str(target.held_dtype).removeprefix("torch.")
    report.kv_cache_dtype = str(target.cache_dtype).removeprefix("torch.")
    report.kv_cache_tokens, report.max_seq_len, report.threads = num_pages * page_size, seq_len, limits.threads
    report.vocab_size, report.pytorch_ops = vocab_size, dict(program.pytorch_ops)
    report.memory = {"weights": program.weight_bytes, "kv_cache": report.kv_cache_tokens * token_bytes}
    args = args.model_copy(
        update={"max_seq_len": seq_len, "max_num_tokens": budget.tokens, "max_batch_size": budget.sequences}
    )
    return Deployment(
        args, program, report, budget, num_pages, vocab_size, plan.output.width, info.position_axes, plan.window
    )


def _make_plan(model: OpenModel, info: ExportInfo, skipped: list[str], report: Report) -> Plan:
    with _stage(report, "capture"), _tracing:
        plan = capture(model.module, info.forward, info.embedding, info.position_axes)
    report.layer_before = list_one_layer(plan)
    with _stage(report, "passes"):
        report.matches = passes.run_passes(plan, skipped)
    report.layer_after = list_one_layer(plan)
    _trim_heap()
    return plan


def _vocab_size(plan: Plan) -> int:
    size = plan.vocab_size or plan.output.width
    if size < plan.output.width:
        raise DeploymentError(f"it gives {plan.output.width} logits but has embeddings for only {size} tokens")
    return size


def _budget(args: LlmArgs, seq_len: int, target: Target) -> Budget:
    assert args.max_batch_size
    default = max(target.default_num_tokens, args.max_batch_size if args.enable_chunked_prefill else seq_len)
    tokens = args.max_num_tokens or default
    sequences = min(args.max_batch_size, tokens)
    # A row of logits is as large as the vocabulary, so a prompt that wants them all is scored a piece at a time.
    return Budget(tokens, sequences, min(tokens, sequences + 128))


def _skipped_passes(args: LlmArgs) -> list[str]:
    for name, options in args.transforms.items():
        if name not in passes.OPTIONAL:
            raise OptionError(
                f"transforms has {name!r}.{suggestion(name, passes.OPTIONAL)} It takes: {', '.join(passes.OPTIONAL)}."
            )
        if options.keys() - {"enabled"} or not isinstance(options.get("enabled", True), bool):
            raise OptionError(f"transforms.{name} takes only 'enabled', as true or false.")
    return [name for name, options in args.transforms.items() if not options.get("enabled", True)]


@contextmanager
def _stage(report: Report, name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    report.seconds[name] = time.perf_counter() - start
    logger.info("%s took %.2f s", name, report.seconds[name])


@contextmanager
def _explained(args: LlmArgs) -> Iterator[None]:
    try:
        yield
    except DeploymentError as error:
        raise DeploymentError(
            f"{args.model!r} cannot run in graph mode: {str(error).rstrip('.')}."
        ) from error.__cause__


def _trim_heap() -> None:
    """Gives the system back what a stage left behind. glibc would keep it."""
    gc.collect()
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)

"""The life of a rank that leads a further replica: it deploys with its own workers, scheduler and sampler."""

import importlib
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.control import ControlClient, ControlGroup
from autodeploy.engine.core import Engine
from autodeploy.engine.detokenizer import Decoder
from autodeploy.engine.structured_output.grammar import GrammarCompiler
from autodeploy.errors import OptionError
from autodeploy.executor.cluster import sample_logits
from autodeploy.executor.local import LocalExecutor
from autodeploy.executor.remote import serve_requests
from autodeploy.factories import ModelFactoryRegistry
from autodeploy.loader.inputs import open_inputs
from autodeploy.loader.load import load_model
from autodeploy.worker.tp_group import TensorParallelGroup


def lead(orders: ControlClient) -> None:
    if (recipe := next(iter(orders), None)) is None:
        return
    args = LlmArgs.from_data(recipe["args"])
    if recipe["factory_module"] != "__main__":
        importlib.import_module(recipe["factory_module"])
    if args.model_factory != "auto" and not ModelFactoryRegistry.has(args.model_factory):
        raise OptionError(
            f"The factory {args.model_factory!r} is not registered here. With data_parallel_size, define and register"
            " it in a module that can be imported."
        )
    with ExitStack() as stack:
        tp_group = TensorParallelGroup(recipe["places"], ControlGroup(args.rank_timeout))
        stack.callback(tp_group.close)
        tp_group.control.on_failure(orders.report)
        orders.on_loss = lambda: tp_group.control.fail(OptionError("Rank 0 has given up this start."))
        tp_group.recruit(lambda *summons: orders.note(summons))
        with TemporaryDirectory() as folder:
            for name, content in recipe["tokenizer"].items():
                Path(folder, Path(name).name).write_bytes(content)
            factory = args.model_copy(update={"tokenizer": folder} if recipe["tokenizer"] else {}).create_factory()
            factory.prefetch_checkpoint()
            tokenizer, _, example = open_inputs(args, factory)
        loaded_model = load_model(args, factory, example, tp_group)
        logits = sample_logits(loaded_model)
        executor = LocalExecutor(Engine(loaded_model))
        grammars = GrammarCompiler(tokenizer, loaded_model.num_logits, is_expected=bool(args.guided_decoding_backend))
        stack.callback(executor.shutdown)
        orders.answer((loaded_model.report, loaded_model.config.max_num_tokens, logits))
        del loaded_model
        serve_requests(orders, executor, None if tokenizer is None else Decoder.from_tokenizer(tokenizer), grammars)

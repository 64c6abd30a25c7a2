"""The driver of a data-parallel replica other than rank 0's. It has its own workers, scheduler and sampler."""

import importlib
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from autodeploy.config.llm_args import LlmArgs
from autodeploy.distributed.client import ControlClient
from autodeploy.engine.core import Engine
from autodeploy.engine.detokenizer import Decoder
from autodeploy.engine.structured_output.grammar import GrammarCompiler
from autodeploy.errors import OptionError
from autodeploy.executor.local import LocalExecutor
from autodeploy.executor.messages import LoadReplica, ReplicaReady, WorkersWanted
from autodeploy.executor.remote import ReplicaServer
from autodeploy.executor.replica_check import fingerprint_logits
from autodeploy.factories import ModelFactory, ModelFactoryRegistry
from autodeploy.loader.inputs import open_inputs
from autodeploy.loader.load import load_model
from autodeploy.worker.tp_group import TensorParallelGroup


def run_replica(client: ControlClient) -> None:
    """Loads the model that rank 0 names, and serves rank 0's requests until it disconnects."""
    try:
        command = client.receive(LoadReplica)
    except (EOFError, OSError):
        return
    args = LlmArgs.from_data(command.args)
    _import_factory(args, command.factory_module)
    with ExitStack() as stack:
        tp_group = TensorParallelGroup(command.placements, args.rank_timeout)
        stack.callback(tp_group.close)
        tp_group.control.on_failure(client.report_error)
        client.on_driver_lost = lambda: tp_group.control.fail(OptionError("Rank 0 has given up this start."))
        tp_group.accept_workers(lambda ranks, rendezvous: client.notify(WorkersWanted(ranks, rendezvous)))
        with TemporaryDirectory() as folder:
            factory = _create_factory(args, command.tokenizer_files, folder)
            factory.prefetch_checkpoint()
            tokenizer, _, example = open_inputs(args, factory)
            loaded_model = load_model(args, factory, example, tp_group)
        ready = ReplicaReady(loaded_model.report, loaded_model.config.max_num_tokens, fingerprint_logits(loaded_model))
        executor = LocalExecutor(Engine(loaded_model))
        stack.callback(executor.shutdown)
        grammars = GrammarCompiler(tokenizer, loaded_model.num_logits, is_expected=bool(args.guided_decoding_backend))
        client.reply(ready)
        del loaded_model  # So the weights are freed when the engine stops.
        decoder = None if tokenizer is None else Decoder.from_tokenizer(tokenizer)
        ReplicaServer(client, executor, decoder, grammars).serve()


def _import_factory(args: LlmArgs, module: str) -> None:
    """Registers the model's factory in this process, by importing the module that defines it."""
    if module != "__main__":
        importlib.import_module(module)
    if args.model_factory != "auto" and not ModelFactoryRegistry.has(args.model_factory):
        raise OptionError(
            f"The factory {args.model_factory!r} is not registered here. With data_parallel_size, define and register"
            " it in a module that can be imported."
        )


def _create_factory(args: LlmArgs, tokenizer_files: dict[str, bytes], folder: str) -> ModelFactory:
    """Creates the factory. If rank 0 has sent a tokenizer's files, it takes the tokenizer from those, in `folder`."""
    if not tokenizer_files:
        return args.create_factory()
    for name, content in tokenizer_files.items():
        Path(folder, Path(name).name).write_bytes(content)
    return args.model_copy(update={"tokenizer": folder}).create_factory()

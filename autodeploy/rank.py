"""What every rank but the first does. Those that an LLM starts run this module, and import the rest later."""

import importlib
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from autodeploy.distributed import job
from autodeploy.distributed.crew import Crew, Orders
from autodeploy.errors import OptionError

_LEAVING_SECONDS = 5


def join_launcher(timeout: float) -> job.LaunchedJob | None:
    """Under mpirun or torchrun, only rank 0 returns from this."""
    return job.join_launcher(serve, timeout)


def serve(orders: Orders) -> bool:
    """Takes a part in each LLM that rank 0 makes, on a thread of its own. Returns whether rank 0 ended the job."""
    from autodeploy.engine import ranks  # noqa: F401  It names the data that may arrive.
    from autodeploy.engine.placement import Seat

    logging.getLogger("autodeploy").setLevel(logging.ERROR)  # Rank 0 gives the same warnings.
    threads: list[threading.Thread] = []
    for order in orders:
        if order["order"] == "describe":
            orders.answer(Seat.here())
        elif order["order"] == "exit":
            for thread in threads:
                thread.join(_LEAVING_SECONDS)
            return not any(thread.is_alive() for thread in threads)
        else:
            role = _lead if order["order"] == "lead" else _follow
            threads = [thread for thread in threads if thread.is_alive()]
            threads.append(threading.Thread(target=_play, args=(role, order["invitation"], orders), daemon=True))
            threads[-1].start()
    return False


def _play(role: Callable[[Orders], None], invitation: Any, job_orders: Orders) -> None:
    try:
        orders = Orders(invitation, job_orders.rank)
    except Exception as error:
        return job_orders.report(error)
    try:
        role(orders)
    except Exception as error:
        orders.report(error)
    finally:
        orders.close()


def _follow(orders: Orders) -> None:
    from autodeploy.engine.follower import Follower

    Follower(orders).serve()


def _lead(orders: Orders) -> None:
    """Deploys a replica with its own followers, scheduler and sampler."""
    from autodeploy.args import LlmArgs
    from autodeploy.engine.detokenizer import Decoder
    from autodeploy.engine.drafts.deploy import deploy_with_drafts
    from autodeploy.engine.executor import Executor
    from autodeploy.engine.grammar import Grammars
    from autodeploy.engine.loop import Engine
    from autodeploy.engine.ranks import sample_logits
    from autodeploy.engine.remote import serve_requests
    from autodeploy.engine.team import Team
    from autodeploy.factories import ModelFactoryRegistry
    from autodeploy.llm import open_inputs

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
        team = Team(recipe["places"], Crew(args.rank_timeout))
        stack.callback(team.close)
        team.crew.on_failure(orders.report)
        orders.on_loss = lambda: team.crew.fail(OptionError("Rank 0 has given up this start."))
        team.recruit(lambda *summons: orders.note(summons))
        with TemporaryDirectory() as folder:
            for name, content in recipe["tokenizer"].items():
                Path(folder, Path(name).name).write_bytes(content)
            factory = args.model_copy(update={"tokenizer": folder} if recipe["tokenizer"] else {}).create_factory()
            factory.prefetch_checkpoint()
            tokenizer, _, example = open_inputs(args, factory)
        deployment = deploy_with_drafts(args, factory, example, team)
        logits, executor = sample_logits(deployment), Executor(Engine(deployment))
        grammars = Grammars(tokenizer, deployment.num_logits, is_expected=bool(args.guided_decoding_backend))
        stack.callback(executor.shutdown)
        orders.answer((deployment.report, deployment.args.max_num_tokens, logits))
        del deployment
        serve_requests(orders, executor, None if tokenizer is None else Decoder.of(tokenizer), grammars)


if __name__ == "__main__":
    job.serve_spawned(serve)

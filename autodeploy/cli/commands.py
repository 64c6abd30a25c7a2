"""Parses the command line. Each command imports what it needs, so `--help` is quick."""

import argparse
import importlib
import logging

from autodeploy import __version__
from autodeploy.cli import options, serve_flags, trtllm_serve
from autodeploy.cli.bench_flags import BENCH_FLAGS
from autodeploy.cli.triton import TRITON_FLAGS
from autodeploy.distributed.launchers import find_launcher
from autodeploy.shim.trtllm import upstream


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autodeploy", description="Runs a Hugging Face language model, fast.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        options.add_engine_flags(subparser)
        return subparser

    generate = command("generate", "Complete prompts from the command line or from a file.")
    generate.add_argument("prompts", nargs="*", metavar="PROMPT")
    generate.add_argument(
        "-i", "--input", metavar="FILE", help="a prompt on each line, as text or JSON; - is standard input"
    )
    generate.add_argument("-o", "--output", metavar="FILE", help="write JSON Lines here; - is standard output")
    generate.add_argument("--chat", action="store_true", help="send each text as a user's message")
    generate.add_argument(
        "--image", action="append", metavar="FILE", help="show it with each text, as --chat does; may be repeated"
    )
    options.add_sampling_flags(generate, max_tokens=128)

    chat = command("chat", "Talk to a model. /clear starts anew, and /exit or Ctrl-D leaves.")
    chat.add_argument("--system", metavar="TEXT", help="the system message")
    chat.add_argument(
        "--image", action="append", metavar="FILE", help="show it with the first message; may be repeated"
    )
    options.add_sampling_flags(chat, max_tokens=1024)

    embed = command("embed", "Print the embedding of each text, as JSON Lines.")
    embed.add_argument("prompts", nargs="*", metavar="TEXT")
    embed.add_argument("-i", "--input", metavar="FILE", help="a text on each line, as for generate")
    options.add_flags(embed, options.EMBEDDING | options.LORA)

    serve = command("serve", "Answer OpenAI's API over HTTP. It takes the flags and the YAML file of trtllm-serve.")
    serve.allow_abbrev = False
    serve_flags.add_serve_flags(serve)

    summary = "Run TensorRT-LLM's server on this engine, or without TensorRT-LLM the same as serve."
    commands.add_parser("trtllm-serve", help=summary)

    triton = command("triton", "Serve NeMo's tensors with Triton Inference Server, over HTTP and gRPC.")
    options.add_flags(triton.add_argument_group("server"), TRITON_FLAGS)

    build = command("build", "Write an artifact, which starts with no capture, no checkpoint and no network.")
    build.add_argument("-o", "--output", required=True, metavar="DIR", help="a new folder, or an artifact to replace")

    cache = commands.add_parser("cache", help="List or clear the cached plans and quantized weights.")
    cache.add_argument("action", choices=["list", "clear"])
    options.add_flags(cache, {"cache_dir": {"metavar": "DIR", "help": "default: AD_CACHE_DIR, or ~/.cache/autodeploy"}})
    cache.set_defaults(verbose=False, rank_timeout=None)

    inspect = command("inspect", "Show the report, one layer before and after the passes, and the time per op.")
    inspect.add_argument("--json", action="store_true", help="print all of it as JSON")

    bench = command("bench", "Measure latency and throughput over a sweep of concurrency.")
    options.add_flags(bench, BENCH_FLAGS)
    return parser


def _join_launcher(timeout: float | None = None) -> None:
    """At once, since files and standard input are for rank 0 alone."""
    if find_launcher():
        from autodeploy.config.llm_args import DEFAULT_RANK_TIMEOUT
        from autodeploy.executor.rank_main import join_launcher

        join_launcher(max(1, timeout or DEFAULT_RANK_TIMEOUT))


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if args.command in ("generate", "embed") and not any(argument.startswith("-") for argument in rest):
        args.prompts += rest  # argparse takes no positional argument after a flag.
    elif rest:  # Flags are named without their values, since one may be a key.
        flags = [argument.partition("=")[0] for argument in rest if argument.startswith("-")]
        parser.error(f"unrecognized arguments: {' '.join(flags or rest)}")
    return args


def run(argv: list[str]) -> int:
    logging.basicConfig(format="autodeploy: %(message)s")
    if argv[:1] == ["trtllm-serve"]:  # Its flags are those of whichever server runs.
        arguments = trtllm_serve.as_serve(argv[1:])
        if upstream.is_installed():
            return trtllm_serve.run_upstream(arguments, _join_launcher)
        argv = ["serve", *arguments]
    args = _parse(argv)
    logging.getLogger("autodeploy").setLevel(logging.INFO if args.verbose else logging.WARNING)
    _join_launcher(args.rank_timeout)
    return importlib.import_module(f"autodeploy.cli.{args.command}").run(args)

"""Parses the command line. Each command imports what it needs, so `--help` is quick."""

import argparse
import importlib
import logging
from typing import Any

from autodeploy import __version__
from autodeploy.cli import options, serve_flags, trtllm_serve, vllm_flags
from autodeploy.cli.bench_flags import BENCH_FLAGS
from autodeploy.cli.ray_flags import RAY_FLAGS
from autodeploy.cli.triton import TRITON_FLAGS
from autodeploy.distributed.launchers import find_launcher
from autodeploy.errors import suggestion
from autodeploy.shim.trtllm import upstream
from autodeploy.utils import progress


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of the whole command line."""
    parser = argparse.ArgumentParser(prog="autodeploy", description="Runs a Hugging Face language model, fast.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def model_command(name: str, summary: str, **model_settings: str) -> argparse.ArgumentParser:
        epilog = "It also takes vLLM's flags, such as --max-model-len. docs/migrating/from-vllm.md lists them."
        subparser = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        options.add_model_argument(subparser, **model_settings)
        options.add_engine_flags(subparser)
        return subparser

    generate = model_command("generate", "Complete prompts from the command line or from a file.")
    _add_generate_flags(generate)

    chat = model_command("chat", "Chat with a model. /clear starts a new chat, and /exit or Ctrl-D leaves.")
    _add_chat_flags(chat)

    embed = model_command("embed", "Print the embedding of each text, as JSON Lines.")
    embed.add_argument("prompts", nargs="*", metavar="TEXT")
    _add_file_flags(embed)
    options.add_flags(embed, options.EMBEDDING | options.LORA)

    run_batch = model_command("run-batch", "Answer a file of requests in OpenAI's batch format.")
    _add_run_batch_flags(run_batch)

    summary = "Run an OpenAI-compatible server. It takes the flags and YAML file of trtllm-serve."
    serve = model_command("serve", summary, nargs="?")
    serve.add_argument("more_models", nargs="*", metavar="MODEL", help="further models, which requests choose by name")
    serve.allow_abbrev = False
    serve_flags.add_serve_flags(serve)

    ray_serve = model_command("ray-serve", "Run that server over replicas on a Ray cluster.")
    ray_serve.allow_abbrev = False
    options.add_flags(ray_serve.add_argument_group("replicas"), RAY_FLAGS)
    serve_flags.add_serve_flags(ray_serve)

    summary = "Run TensorRT-LLM's server on this engine. Without TensorRT-LLM, this is the same as serve."
    commands.add_parser("trtllm-serve", help=summary)

    triton = model_command("triton", "Run Triton Inference Server over HTTP and gRPC, with NeMo's inputs and outputs.")
    options.add_flags(triton.add_argument_group("server"), TRITON_FLAGS)

    build = model_command("build", "Write an artifact, which starts with no graph capture, checkpoint or network.")
    build.add_argument("-o", "--output", required=True, metavar="DIR", help="a new folder, or an artifact to replace")
    build.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        metavar="FILE",
        help="fit --quantize int4 to the text in this file, or without one to text that the model writes",
    )

    cache = commands.add_parser(
        "cache", help="List or clear the compile cache, which holds plans and quantized weights."
    )
    cache.add_argument("action", choices=["list", "clear"])
    options.add_flags(cache, {"cache_dir": {"metavar": "DIR", "help": "default: AD_CACHE_DIR, or ~/.cache/autodeploy"}})
    cache.set_defaults(verbose=False, rank_timeout=None)

    inspect = model_command("inspect", "Show the report, one layer before and after the passes, and the time per op.")
    inspect.add_argument("--json", action="store_true", help="print all of it as JSON")

    bench = model_command("bench", "Measure latency and throughput at several levels of concurrency.")
    options.add_flags(bench, BENCH_FLAGS)
    return parser


def _add_file_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        metavar="FILE",
        help="lines of text or JSON, a JSON array, CSV, TSV or Parquet; - is standard input",
    )
    column = {"metavar": "NAME", "help": "the column or key of --input that holds the prompts (default: prompt)"}
    options.add_flags(parser, {"prompt_column": column})
    _add_output_flags(parser, "JSON Lines, or by its suffix CSV, TSV or Parquet")


def _add_output_flags(parser: argparse.ArgumentParser, forms: str, *other_names: str) -> None:
    parser.add_argument(
        "-o",
        "--output",
        *other_names,
        metavar="FILE",
        help=f"write the results here as {forms}, or go on with them if this job was stopped; - is standard output",
    )
    parser.add_argument("--overwrite", action="store_true", help="start anew even if the output is unfinished")


def _add_run_batch_flags(parser: argparse.ArgumentParser) -> None:
    summary = "a request on each line; - is standard input"
    parser.add_argument("-i", "--input", "--input-file", required=True, metavar="FILE", help=summary)
    _add_output_flags(parser, "JSON Lines", "--output-file")
    options.add_flags(parser.add_argument_group("requests"), serve_flags.REQUEST_SETTINGS)


def _add_generate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompts", nargs="*", metavar="PROMPT")
    _add_file_flags(parser)
    parser.add_argument("--chat", action="store_true", help="send each text as a user's message")
    parser.add_argument("--system", metavar="TEXT", help="the system message; implies --chat")
    schema = {"metavar": "FILE", "help": "a JSON schema that each answer follows: its file or its text"}
    options.add_flags(parser, {"json_schema": schema})
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="send an image with each text; implies --chat; may be repeated"
    )
    options.add_sampling_flags(parser, max_tokens=128)


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="send an image with the first message; may be repeated"
    )
    options.add_sampling_flags(parser, max_tokens=1024)


def _join_launcher(timeout: float | None = None) -> None:
    """Under mpirun or torchrun, makes every rank but rank 0 a worker.

    This comes before the subcommand runs, since files and standard input are for rank 0 alone.
    """
    if find_launcher():
        from autodeploy.config.llm_args import DEFAULT_RANK_TIMEOUT
        from autodeploy.executor.rank_main import join_launcher

        join_launcher(max(1, timeout or DEFAULT_RANK_TIMEOUT))


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = build_parser()
    known_flags = _flags_of(parser, argv[0]) if argv else []
    of_vllm: dict[str, Any] = {}
    if "--max-seq-len" in known_flags:  # The command loads a model.
        spellings = vllm_flags.spellings(known_flags)
        of_vllm, arguments = vllm_flags.split(argv[1:], f"{parser.prog} {argv[0]}", spellings)
        argv = [argv[0], *arguments]
        known_flags += spellings
    args, rest = parser.parse_known_args(argv)
    if args.command in ("generate", "embed") and not any(argument.startswith("-") for argument in rest):
        args.prompts += rest  # argparse takes no positional argument after a flag.
    elif rest:  # Flags are named without their values, since one may be a key.
        flags = [argument.partition("=")[0] for argument in rest if argument.startswith("-")]
        if not flags and getattr(args, "api_key", None):
            parser.error("a value belongs to no flag. --api-key and --served-model-name take one value each.")
        advice = _advice(flags[0], known_flags) if flags else ""
        parser.error(f"unrecognized arguments: {' '.join(flags or rest)}.{advice}")
    if args.command == "serve" and args.model is None and not args.models:
        parser.error("serve needs a MODEL, or --models FILE")
    vllm_flags.apply(of_vllm, args)
    return args


def _flags_of(parser: argparse.ArgumentParser, command: str) -> list[str]:
    """Returns all flags of a subcommand, or none if there is no such subcommand."""
    (commands,) = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if command not in commands.choices:
        return []
    return [flag for action in commands.choices[command]._actions for flag in action.option_strings]


def _advice(flag: str, known_flags: list[str]) -> str:
    """Returns what to type in place of an unknown flag, with a leading space."""
    from autodeploy.config.llm_args import LlmArgs

    name = flag.lstrip("-").replace("-", "_")
    if name.partition(".")[0] in LlmArgs.model_fields and "--config" in known_flags:
        if "--set" in known_flags:
            return f" Give that option as --set {name}=VALUE."
        return " Give that option in a YAML file, with --config."
    dashed_flags = [known for known in known_flags if "_" not in known]
    # Many flags share a word such as "enable", which alone must not make a match.
    return suggestion(flag.replace("_", "-"), dashed_flags, cutoff=0.75) or " --help lists the flags."


def run(argv: list[str]) -> int:
    """Runs the subcommand that the arguments name, and returns its exit status."""
    logging.basicConfig(format="autodeploy: %(message)s")
    if argv[:1] == ["trtllm-serve"]:  # Its flags are those of whichever server runs.
        arguments = trtllm_serve.as_serve(argv[1:])
        if upstream.is_installed():
            return trtllm_serve.run_upstream(arguments, _join_launcher)
        argv = ["serve", *arguments]
    args = _parse(argv)
    progress.show_on_terminal()
    logging.getLogger("autodeploy").setLevel(logging.INFO if args.verbose else logging.WARNING)
    if args.command == "serve" and serve_flags.needs_gateway(args):
        return importlib.import_module("autodeploy.cli.serve_models").run(args)
    _join_launcher(args.rank_timeout)
    module = args.command.replace("-", "_")
    return importlib.import_module(f"autodeploy.cli.{module}").run(args)

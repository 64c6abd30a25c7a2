"""`autodeploy chat`: a conversation in the terminal."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import autodeploy
from autodeploy.cli import interrupt, options, terminal
from autodeploy.config.llm_args import LlmArgs, explicit_options
from autodeploy.errors import OptionError, RequestError
from autodeploy.llmapi.result import RequestOutput


def run(args: argparse.Namespace) -> int:
    """Answers each line of standard input. If that is not a terminal, it returns 1 once any request has failed."""
    params = options.sampling_params(args)
    images = options.image_parts(args)
    opening: list[dict[str, Any]] = []
    if args.system:
        opening.append({"role": "system", "content": args.system})
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` editing and history.

    llm_args = LlmArgs(**options.engine_options(args))
    with autodeploy.LLM(**options.INTERACTIVE_DEFAULTS | explicit_options(llm_args)) as llm:
        # This fails before the user types anything if there is no chat template, or it takes no images.
        llm.input_processor({"messages": [*opening, options.user_message("Hello", images)]}, params)
        lora = options.lora_request(args, llm)
        history = opening
        has_failed = False
        for line in _read_lines("> " if is_interactive else ""):
            if line == "/clear":
                history = opening
                continue
            is_first = history is opening
            messages = [*history, options.user_message(line, images if is_first else [])]
            try:
                result = llm.generate_async({"messages": messages}, params, lora, streaming=True)
                answer = _print_answer(result, is_interactive)
                history = [*messages, {"role": "assistant", "content": answer}]
            except RequestError as error:
                print(f"autodeploy: error: {error} /clear starts a new chat.", file=sys.stderr)
                has_failed = True
            except KeyboardInterrupt:  # It ends the answer. At the prompt it ends the chat.
                if not is_interactive or interrupt.was_received():
                    raise
                print()
    return 1 if has_failed and not is_interactive else 0


def _print_answer(result: RequestOutput, is_interactive: bool) -> str:
    if not is_interactive:
        return terminal.stream(result)
    with interrupt.catchable():
        return terminal.stream(result)


def _read_lines(prompt: str) -> Iterator[str]:
    """Yields each line that is not blank, until /exit or the end of the input."""
    while True:
        try:
            line = input(prompt).strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise OptionError(f"The input is not {error.encoding} text. Convert it, or set PYTHONIOENCODING.") from None
        if line == "/exit":
            return
        if line:
            yield line

"""autodeploy chat"""

import argparse
import sys
from contextlib import nullcontext, suppress

import autodeploy
from autodeploy.cli import interrupt, options, terminal
from autodeploy.errors import OptionError, RequestError


def run(args: argparse.Namespace) -> int:
    params = options.sampling_params(args)
    images = options.image_parts(args)
    opening = [{"role": "system", "content": args.system}] if args.system else []
    if interactive := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives `input` editing and history.
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        # Is there a template, and does it take the images?
        llm.input_processor({"messages": [*opening, options.user_message("Hello", images)]}, params)
        history = opening
        failed = False
        lora = options.lora_request(args, llm)
        while (line := _read("> " if interactive else "")) != "/exit":
            if line == "/clear":
                history = opening
            elif line:
                messages = [*history, options.user_message(line, images if history is opening else [])]
                try:
                    result = llm.generate_async({"messages": messages}, params, lora, streaming=True)
                    with interrupt.catchable() if interactive else nullcontext():
                        answer = terminal.stream(result)
                    history = [*messages, {"role": "assistant", "content": answer}]
                except RequestError as error:
                    print(f"autodeploy: error: {error} /clear starts a new chat.", file=sys.stderr)
                    failed = True
                except KeyboardInterrupt:  # It ends the answer. At the prompt it ends the chat.
                    if not interactive or interrupt.was_received():
                        raise
                    print()
    return 1 if failed and not interactive else 0


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise OptionError(f"The input is not {error.encoding} text. Convert it, or set PYTHONIOENCODING.") from None

"""`autodeploy embed`: writes the embedding of each text."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import autodeploy
from autodeploy.cli import options
from autodeploy.cli.batch import row_options, runner
from autodeploy.cli.batch.prompt_task import PromptTask, unwrapped
from autodeploy.cli.batch.rows import Record
from autodeploy.cli.batch.task import Usage
from autodeploy.errors import OptionError
from autodeploy.llmapi.result import RequestOutput

_CONVERTERS: dict[str, row_options.Converter] = {
    **dict.fromkeys(("pooling", "prompt_name"), row_options.text),
    **dict.fromkeys(("normalize", "truncate"), row_options.switch),
    **dict.fromkeys(("dimensions", "truncate_prompt_tokens"), row_options.integer),
}


def run(args: argparse.Namespace) -> int:
    """Writes a record for each text that the output does not hold yet. It returns 1 if any has failed."""
    if bool(args.prompts) == bool(args.input):
        raise OptionError("Give texts on the command line, or a file of them with --input, but not both.")
    return runner.run(args, EmbedTask(args))


class EmbedTask(PromptTask):
    """Embeds the text of each row."""

    prompt_field = "text"
    result_columns = ("embedding", "error")
    converters = _CONVERTERS

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.settings = options.given(args, options.EMBEDDING)

    def request(self, prompt: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return unwrapped(prompt), self.settings | options

    @contextmanager
    def running(self, llm: "autodeploy.LLM") -> Iterator[None]:
        self._llm = llm
        self._lora = options.lora_request(self.args, llm)
        yield

    def start(self, request: tuple[Any, dict[str, Any]]) -> RequestOutput:
        text, settings = request
        return self._llm.embed_async(text, lora_request=self._lora, **settings)

    def finish(self, handle: RequestOutput) -> tuple[Record, Usage]:
        embedding = handle.result().embedding
        assert embedding is not None
        return {"embedding": embedding.tolist()}, Usage(len(handle.prompt_token_ids))

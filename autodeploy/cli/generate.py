"""`autodeploy generate`: completes prompts from the command line or from a file."""

import argparse
import dataclasses
import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import autodeploy
from autodeploy.cli import options, terminal
from autodeploy.cli.batch import row_options, runner, tables
from autodeploy.cli.batch.prompt_task import PromptTask, unwrapped
from autodeploy.cli.batch.rows import Record, Row
from autodeploy.cli.batch.task import Usage
from autodeploy.cli.text_file import read_text
from autodeploy.config.guided_decoding import GrammarError, GuidedDecodingParams
from autodeploy.config.sampling_params import SamplingParams
from autodeploy.errors import OptionError, RequestError
from autodeploy.llmapi.result import RequestOutput

_CONVERTERS: dict[str, row_options.Converter] = {
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed", "truncate_prompt_tokens"), row_options.integer),
    **dict.fromkeys(("temperature", "top_p", "min_p"), row_options.number),
    **dict.fromkeys(("repetition_penalty", "presence_penalty", "frequency_penalty"), row_options.number),
    **dict.fromkeys(("ignore_eos", "include_stop_str_in_output"), row_options.switch),
    **dict.fromkeys(("add_special_tokens", "skip_special_tokens"), row_options.switch),
    "stop": row_options.one_or_list,
    "stop_token_ids": row_options.integers,
    "json_schema": row_options.schema,
    "system": row_options.text,
}
_USE_RUN_BATCH = "A request of autodeploy run-batch may have any field of the server's."
_OTHER_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - _CONVERTERS.keys()
_REFUSED = {
    **dict.fromkeys((*_OTHER_FIELDS, "top_logprobs", "logit_bias", "tool_choice", "reasoning_effort"), _USE_RUN_BATCH),
    **dict.fromkeys(("max_completion_tokens", "max_new_tokens", "max_output_tokens"), "Use max_tokens."),
    "stop_sequences": "Use stop.",
    "system_prompt": "Use system.",
    **dict.fromkeys(("response_format", "guided_decoding", "guided_json", "structured_outputs"), "Use json_schema."),
    "sampling_params": "Give each option a key of its own.",
}


def run(args: argparse.Namespace) -> int:
    """Streams each answer, or with --input or --output runs a batch. It returns 1 if any prompt has failed."""
    if bool(args.prompts) == bool(args.input):
        raise OptionError("Give prompts on the command line, or a file of them with --input, but not both.")
    task = GenerateTask(args)
    if args.input or args.output:
        return runner.run(args, task)
    entries = [task.entry(Row(None, prompt)) for prompt in args.prompts]
    with autodeploy.LLM(**options.engine_options(args)) as llm, task.running(llm):
        num_failed = sum(not _show(result) for _, result in runner.started(llm, task, entries))
    return 1 if num_failed else 0


class GenerateTask(PromptTask):
    """Answers the prompt of each row. A row's options override the flags.

    Raises:
        OptionError: If a flag is not valid.
    """

    result_columns = ("text", "finish_reason", "prompt_tokens", "completion_tokens", "error")
    converters = _CONVERTERS
    refused = _REFUSED

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self._sampling = options.sampling_settings(args)
        if args.json_schema is not None:
            self._sampling["json_schema"] = _read_schema(args.json_schema)
        self._params = _sampling_params(self._sampling)
        self._images = options.image_parts(args)
        self._writes_table = bool(tables.suffix_of_table(args.output))
        digests = [hashlib.sha256(part["image"].tobytes()).hexdigest() for part in self._images]
        self.settings = self._sampling | {"chat": args.chat, "system": args.system, "images": digests}

    def shown(self, prompt: Any) -> Any:
        return unwrapped(prompt) if self._writes_table else prompt

    def request(self, prompt: Any, options: dict[str, Any]) -> tuple[Any, SamplingParams]:
        system = options.pop("system", self.args.system)
        params = _sampling_params(self._sampling | options) if options else self._params
        return self._full_prompt(prompt, system), params

    def _full_prompt(self, prompt: Any, system: str | None) -> Any:
        """Makes a chat of a list of messages, and of a text if the flags ask for one. Adds the system message."""
        content = unwrapped(prompt)
        if isinstance(content, str) and (self.args.chat or self._images or system):
            prompt = {"messages": [options.user_message(content, self._images)]}
        elif self._images:
            raise OptionError(f"--image goes with texts, not with {prompt!r:.60}. Put the image in that prompt itself.")
        elif isinstance(content, list) and content and isinstance(content[0], dict):
            prompt = {"messages": content}
        if not system:
            return prompt
        match prompt:
            case {"messages": [{"role": "system" | "developer"}, *_]}:
                raise OptionError("the chat has a system message, and so cannot take another. Leave one of them out.")
            case {"messages": list(messages)} if prompt.get("prompt_token_ids") is None:
                return prompt | {"messages": [{"role": "system", "content": system}, *messages]}
        raise OptionError(f"a system message goes with a text or a chat, not with {prompt!r:.60}.")

    @contextmanager
    def running(self, llm: "autodeploy.LLM") -> Iterator[None]:
        self._llm = llm
        self._lora = options.lora_request(self.args, llm)
        if self._params.guided_decoding:  # A schema that does not compile would fail every row.
            try:
                llm.generate_async([0], self._params).abort()
            except GrammarError as error:
                raise OptionError(f"--json-schema: {error}") from None
        yield

    def start(self, request: tuple[Any, SamplingParams]) -> RequestOutput:
        prompt, params = request
        streams = not (self.args.input or self.args.output)
        return self._llm.generate_async(prompt, params, lora_request=self._lora, streaming=streams)

    def finish(self, handle: RequestOutput) -> tuple[Record, Usage]:
        output = handle.result().outputs[0]
        usage = Usage(len(handle.prompt_token_ids), output.length, is_cut=output.finish_reason == "length")
        counts = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        return {"text": output.text, "finish_reason": output.finish_reason} | counts, usage


def _read_schema(source: str) -> dict[str, Any]:
    """Returns the schema that --json-schema holds or names."""
    text = source if source.lstrip().startswith("{") else read_text(source)
    try:
        return row_options.schema(text)
    except ValueError as error:
        raise OptionError(f"--json-schema {source[:200]!r} must be {error}.") from None


def _sampling_params(settings: dict[str, Any]) -> SamplingParams:
    fields = dict(settings)
    if "json_schema" in fields:
        fields["guided_decoding"] = GuidedDecodingParams(json=fields.pop("json_schema"))
    return SamplingParams(**fields)


def _show(result: RequestOutput | RequestError) -> bool:
    """Prints an answer as it comes, or its error. It returns whether the request has succeeded."""
    try:
        if isinstance(result, RequestError):
            raise result
        terminal.stream(result)
    except RequestError as error:
        print(f"autodeploy: error: {error}", file=sys.stderr)
        return False
    return True

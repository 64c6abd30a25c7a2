"""autodeploy embed"""

import argparse
import json

import autodeploy
from autodeploy.cli import options
from autodeploy.cli.prompt_file import Entry, read_prompts
from autodeploy.errors import OptionError, RequestError

_AT_ONCE = 256


def run(args: argparse.Namespace) -> int:
    if bool(args.prompts) == bool(args.input):
        raise OptionError("Give texts on the command line, or a file of them with --input, but not both.")
    entries = read_prompts(args.input) if args.input else [Entry(text, {}) for text in args.prompts]
    failures = 0
    settings = options.given(args, options.EMBEDDING)
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        lora = options.lora_request(args, llm)
        for start in range(0, len(entries), _AT_ONCE):
            batch = entries[start : start + _AT_ONCE]
            texts = [
                x["prompt"] if isinstance(x := entry.prompt, dict) and x.keys() == {"prompt"} else x for entry in batch
            ]
            vectors = llm.embed(texts, lora_request=lora, return_errors=True, **settings)
            for entry, text, vector in zip(batch, texts, vectors, strict=True):
                failures += (has_failed := isinstance(vector, RequestError))
                result = {"error": str(vector)} if has_failed else {"embedding": vector.tolist()}
                print(json.dumps(entry.labels | {"text": text} | result), flush=True)
    return 1 if failures else 0

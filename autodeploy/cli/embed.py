"""`autodeploy embed`: prints the embedding of each text."""

import argparse
import json

import autodeploy
from autodeploy.cli import options
from autodeploy.cli.prompt_file import entries_of
from autodeploy.errors import OptionError, RequestError

_BATCH_SIZE = 256


def run(args: argparse.Namespace) -> int:
    """Prints a line of JSON for each text. It returns 1 if any has failed."""
    if bool(args.prompts) == bool(args.input):
        raise OptionError("Give texts on the command line, or a file of them with --input, but not both.")
    entries = entries_of(args.prompts, args.input)
    settings = options.given(args, options.EMBEDDING)
    status = 0
    with autodeploy.LLM(**options.engine_options(args)) as llm:
        lora = options.lora_request(args, llm)
        for start in range(0, len(entries), _BATCH_SIZE):
            batch = entries[start : start + _BATCH_SIZE]
            texts = [entry.unwrapped() for entry in batch]
            vectors = llm.embed(texts, lora_request=lora, return_errors=True, **settings)
            for entry, text, vector in zip(batch, texts, vectors, strict=True):
                record = entry.labels | {"text": text}
                if isinstance(vector, RequestError):
                    record["error"] = str(vector)
                    status = 1
                else:
                    record["embedding"] = vector.tolist()
                print(json.dumps(record), flush=True)
    return status

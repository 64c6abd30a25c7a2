"""How many real JSON schemas compile, and whether their grammars tell valid instances from invalid ones.

usage: json_schemas.py FOLDER [SEED [COUNT]]

FOLDER is maskbench/data of https://github.com/guidance-ai/jsonschemabench, in which each file has a schema and
instances of it. The sample is drawn from all of its files. No schema is lenient. An instance counts as accepted if the
grammar takes all of its tokens, in SmolLM2's vocabulary, and may end there. A valid one can be refused, because an
answer has its properties in the schema's order.
"""

import json
import random
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import transformers

from autodeploy import GuidedDecodingParams, RequestError
from autodeploy.engine.structured_output.grammar import Grammar, GrammarCompiler

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def accepts(grammar: Grammar, instance: Any) -> bool:
    tokens = grammar.vocabulary.ll_tokenizer.tokenize_str(json.dumps(instance, ensure_ascii=False))
    matcher = grammar.ll_matcher.deep_copy()
    return matcher.consume_tokens(tokens) and matcher.is_accepting()


def main(folder: str, seed: str = "0", count: str = "600") -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    compiler = GrammarCompiler(tokenizer, len(tokenizer), is_expected=True)
    paths = random.Random(int(seed)).sample(sorted(Path(folder).glob("*.json")), int(count))
    refusals: Counter[str] = Counter()
    verdicts: Counter[tuple[bool, bool]] = Counter()  # By whether an instance is valid, and whether it is accepted.
    for path in paths:
        case = json.loads(path.read_bytes())
        try:
            grammar = compiler.compile(GuidedDecodingParams(json=json.dumps(case["schema"])), [])
        except RequestError as error:
            refusals[re.sub(r"\d+", "N", str(error).partition(": ")[2])[:48]] += 1
            continue
        assert grammar
        for test in case.get("tests", []):
            is_accepted = accepts(grammar, test["data"])
            verdicts[test["valid"], is_accepted] += 1
            if is_accepted and not test["valid"]:
                print(f"An invalid instance of {path.name} is accepted.")
    num_compiled = len(paths) - refusals.total()
    print(f"Compiled: {num_compiled} of {len(paths)} schemas ({num_compiled / len(paths):.1%})")
    for name, is_valid in ("Valid", True), ("Invalid", False):
        total = verdicts[is_valid, True] + verdicts[is_valid, False]
        print(f"{name} instances accepted: {verdicts[is_valid, True]} of {total}")
    for reason, number in refusals.most_common():
        print(f"{number:4} refused: {reason}")


if __name__ == "__main__":
    main(*sys.argv[1:])

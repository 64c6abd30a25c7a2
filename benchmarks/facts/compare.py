"""Compares two lm-eval runs of these tasks, sample by sample: compare.py FOLDER FOLDER. See docs/serving/clients.md."""

import json
import sys
from pathlib import Path
from typing import Any

TOLERANCE = 1e-3


def answers(folder: str, task: str) -> list[Any]:
    """From the newest run in the folder."""
    path = max(Path(folder).rglob(f"samples_{task}_*.jsonl"), key=lambda path: path.name)
    samples = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda sample: sample["doc_id"])
    return [answer for sample in samples for (answer,) in sample["resps"]]


def main(first: str, second: str) -> bool:
    scores, texts = (
        list(zip(answers(first, task), answers(second, task), strict=True)) for task in ("facts_choose", "facts_write")
    )
    error = max(abs(float(a[0]) - float(b[0])) for a, b in scores)
    same_flags = sum(a[1] == b[1] for a, b in scores)
    same_texts = sum(a == b for a, b in texts)
    print(f"largest difference of {len(scores)} log-likelihoods: {error:.2g}")
    print(f"equal is_greedy flags: {same_flags} of {len(scores)}")
    print(f"equal texts: {same_texts} of {len(texts)}")
    return error < TOLERANCE and (same_flags, same_texts) == (len(scores), len(texts))


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))

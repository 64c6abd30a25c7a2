"""Counts the chat templates in a folder whose tool calls read back, and whose grammars allow those calls.

    python -m tests.scripts.read_back_calls [FOLDER]

The default folder is that of the `trl` package, without its copies for training.
"""

import sys
from collections import Counter
from pathlib import Path

from tests.support import real_templates, written_calls


def main():
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else real_templates.FOLDER
    counts = Counter()
    for path in sorted(folder.glob("*.jinja")):
        tokenizer = written_calls.tokenizer_of(path.read_text(encoding="utf-8-sig"), has_tokens=True)
        if path.stem.endswith("_training") or not written_calls.writable_calls(tokenizer):
            continue
        counts["write calls"] += 1
        for label, check in [("read back", written_calls.check_reading), ("are enforced", written_calls.check_grammar)]:
            try:
                check(tokenizer)
            except Exception as error:
                print(f"{path.stem}: {check.__name__}: {error!r:.400}")
            else:
                counts[label] += 1
    print(", ".join(f"{count} {label}" for label, count in counts.items()))


if __name__ == "__main__":
    main()

"""Prints a model's answer as it streams."""

import re
import sys

from autodeploy.llmapi.result import RequestOutput

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def stream(result: RequestOutput) -> str:
    """Prints the answer as it comes, and returns it. A terminal gets no control characters, which it would obey."""
    try:
        for _ in result:
            text = result.outputs[0].text_diff
            if sys.stdout.isatty():
                text = _CONTROLS.sub("\ufffd", text.replace("\r", ""))
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        result.abort()
    print(flush=True)
    return result.outputs[0].text

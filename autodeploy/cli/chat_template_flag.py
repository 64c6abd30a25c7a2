"""Reads and checks the template that --chat_template names or holds."""

import json
import os
from contextlib import suppress

from autodeploy.cli.text_file import read_text
from autodeploy.errors import OptionError


def read_chat_template(source: str) -> str:
    """Returns the text of a Jinja template.

    Args:
        source: The text itself, or its file. Either may be JSON with the key "chat_template", as a processor saves it.

    Raises:
        OptionError: If there is no template, or it does not compile.
    """
    name = f"--chat_template {source[:200]!r}"
    text = source
    if os.path.exists(source):
        text = read_text(source)
    wrapper = None
    with suppress(ValueError):
        wrapper = json.loads(text)
    if isinstance(wrapper, dict) and "chat_template" in wrapper:
        text = wrapper["chat_template"]
    elif source.lower().endswith(".json"):
        raise OptionError(f'{name} must be a JSON file with a "chat_template" in it.')
    if not isinstance(text, str) or ("{{" not in text and "{%" not in text):
        raise OptionError(f"{name} is neither a Jinja template nor the name of a file with one.")
    _check_syntax(name, text)
    return text


def _check_syntax(name: str, template: str) -> None:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)  # With no chats, it only compiles, with transformers' tags.
    except TemplateSyntaxError as error:
        problem = str(error.message).rstrip(".")
        raise OptionError(f"{name} has a syntax error in line {error.lineno}: {problem}. Correct it.") from None

"""The chat templates of real models, read from the `trl` package."""

from importlib.util import find_spec
from pathlib import Path

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))


def template(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")

"""Reads vLLM's flags, which `config/vllm_options.py` lists.

They are taken out of the command line before a command's own parser sees it. So they stay out of its help, and make
none of its abbreviations ambiguous.
"""

import argparse
from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

from autodeploy.cli import serve_flags
from autodeploy.config import vllm_options
from autodeploy.config.vllm_options import TABLE, Entry, Option, Refused, Setting
from autodeploy.errors import OptionError


def spellings(own_flags: Collection[str]) -> dict[str, tuple[str, bool]]:
    """Returns the flags that a command with these flags of its own takes besides.

    Returns:
        For each flag, its name in the table, and whether it turns a switch on rather than off.
    """
    has_server_flags = "--tool-parser" in own_flags  # Other commands have a --lora too, which means something else.
    flags = {}
    for name, entry in TABLE.items():
        if isinstance(entry, Setting) and not (has_server_flags and _flag(entry.target) in own_flags):
            continue
        for flag, is_on in _spellings_of(name, entry):
            if flag not in own_flags:
                flags[flag] = (name, is_on)
    return flags


def _spellings_of(name: str, entry: Entry) -> Iterator[tuple[str, bool]]:
    forms = {name: True}
    if entry.form == "switch":
        forms[f"no_{name}"] = False
        if name.startswith("enable_"):
            forms[name.replace("enable_", "disable_", 1)] = False
    for form, is_on in forms.items():
        yield _flag(form), is_on
        yield f"--{form}", is_on
    if entry.short:
        yield entry.short, True


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def split(argv: list[str], prog: str, flags: dict[str, tuple[str, bool]]) -> tuple[dict[str, Any], list[str]]:
    """Takes vLLM's flags out of a command's arguments.

    Args:
        argv: The arguments after the command's name.
        prog: What an error calls the command.
        flags: What `spellings` gives for the command.

    Returns:
        Their values, by their names in the table, and the other arguments.
    """
    parser = argparse.ArgumentParser(prog, "%(prog)s MODEL [flags]", add_help=False, allow_abbrev=False)
    parser.add_argument("--model", default=argparse.SUPPRESS)  # As vLLM's container image is started.
    for flag, (name, is_on) in flags.items():
        forms: dict[str, dict[str, Any]] = {
            "switch": {"action": "store_const", "const": is_on},
            "value": {},
            "values": {"action": "extend", "nargs": "+"},
        }
        long_flag = _with_two_dashes(flag, flags)
        parser.add_argument(long_flag, dest=name, default=argparse.SUPPRESS, **forms[TABLE[name].form])
    end = argv.index("--") if "--" in argv else len(argv)
    for flag, value in pairwise(argv[:end]):
        if flag in flags and TABLE[flags[flag][0]].form == "switch" and value.lower() in ("true", "false"):
            name = flags[flag][0]  # The value would pass for a model or a prompt.
            parser.error(f"{flag} takes no value. Give {_flag(name)} or {_flag(f'no_{name}')} alone.")
    values, rest = parser.parse_known_args([_with_two_dashes(argument, flags) for argument in argv[:end]])
    given = vars(values)
    if "model" in given:
        rest.insert(0, given.pop("model"))
    return given, rest + argv[end:]


def _with_two_dashes(argument: str, flags: Collection[str]) -> str:
    """Turns a flag such as -tp into --tp. Given the former, argparse would take -t for it too."""
    if argument.partition("=")[0] in flags and not argument.startswith("--"):
        return f"-{argument}"
    return argument


def apply(given: dict[str, Any], args: argparse.Namespace) -> None:
    """Puts the values of vLLM's flags in `args`. Options of `LLM` with no flag of ours go in `args.further_options`.

    Raises:
        OptionError: A flag is refused, has a bad value, or differs from the flag of ours that means the same.
    """
    args.further_options = {}
    for name, value in given.items():
        flag = _flag(name)
        match TABLE[name]:
            case Option(target) | Setting(target) as entry:
                ours = vllm_options.converted(entry, flag, value)
                if target in args:
                    _assign(args, target, _checked(target, flag, ours), flag)
                else:
                    args.further_options[name] = ours if target == name else value
            case entry:
                if isinstance(entry, Refused):
                    vllm_options.check_neutral(entry, flag, value)
                args.further_options[name] = value  # It is logged with the other hints.


def _checked(target: str, flag: str, value: Any) -> Any:
    """Parses a value that is still text as the server's own flag does."""
    parse = serve_flags.SETTINGS.get(target, {}).get("type")
    if not parse or not isinstance(value, str):
        return value
    try:
        return parse(value)
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise OptionError(f"{flag}: {error}.") from None


def _assign(args: argparse.Namespace, target: str, value: Any, flag: str) -> None:
    own = getattr(args, target)
    if isinstance(own, list):
        value = own + value
    elif own not in (None, value):
        raise OptionError(f"{flag} and {_flag(target)} set the same, and differ. Give one of them.")
    setattr(args, target, value)

"""The names by which TensorRT-LLM's and vLLM's options choose a format, and what each stands for.

A format is normally learnt from the chat template. Only those are described here that some templates cannot write.
"""

from dataclasses import replace
from typing import TypeVar

from autodeploy.errors import OptionError, suggestion
from autodeploy.serve.parsing.description import (
    JsonCall,
    KeywordParameters,
    ReasoningFormat,
    ToolCallFormat,
    XmlParameters,
)
from autodeploy.serve.parsing.layout import ARGUMENTS, NAME, pieces

_Format = TypeVar("_Format")

PLAIN = ToolCallFormat()  # For a model whose own format is not known.
_LIST = ToolCallFormat("[", separator=", ", end="]")
_PARAMETER = "<parameter=$key>\n"

HERMES = ToolCallFormat(head="<tool_call>\n", tail="\n</tool_call>")
QWEN_XML = ToolCallFormat(
    head="<tool_call>\n<function=$name>",
    body=XmlParameters(_PARAMETER, _PARAMETER, "\n</parameter>", "\n"),
    tail="\n</function>\n</tool_call>",
)
LLAMA3 = ToolCallFormat(body=JsonCall((("name", NAME), ("parameters", ARGUMENTS))), is_single=True)
MISTRAL = replace(_LIST, begin="[TOOL_CALLS][", has_short_ids=True)
GRANITE = replace(_LIST, begin="<|tool_call|>[")
PYTHONIC = replace(_LIST, head="$name(", body=KeywordParameters(), tail=")")
LFM2 = replace(PYTHONIC, begin="<|tool_call_start|>[", end="]<|tool_call_end|>")
CALL_FORMATS = (HERMES, QWEN_XML, GRANITE, LFM2, MISTRAL)  # Those that a prompt or a tokenizer can point to.

THINK = ReasoningFormat("<think>", "</think>")
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]")
THOUGHT_CHANNEL = ReasoningFormat("<|channel>thought\n", "<channel|>")
REASONING_FORMATS = (THINK, MISTRAL_THINK, THOUGHT_CHANNEL)

RESPONSE_TEMPLATE = "response_template"  # The `tool_parser` that stands for the tokenizer's own declaration.


def _by_name(groups: dict[str, _Format]) -> dict[str, _Format]:
    return {name: value for names, value in groups.items() for name in names.split()}


# A string stands for the format that the chat template writes, which must hold that string.
_TOOL_PARSERS: dict[str, ToolCallFormat | str] = _by_name(
    {
        "hermes qwen3 granite4 ernie45": HERMES,
        "qwen3_coder qwen3_xml mimo step3p5": QWEN_XML,
        "llama3_json llama4_json": LLAMA3,
        "mistral": MISTRAL,
        "granite": GRANITE,
        "pythonic llama4_pythonic": PYTHONIC,
        "lfm2": LFM2,
        "xlam": _LIST,
        "jamba hunyuan_a13b": replace(_LIST, begin="<tool_calls>[", end="]</tool_calls>"),
        "deepseek_v3 deepseek_v31": "<｜tool▁call▁begin｜>",
        "deepseek_v32 deepseek_v4 deepseek_v41": "｜DSML｜",
        "glm4 glm45 glm47 poolside_v1": "<arg_key>",
        "kimi_k2": "<|tool_call_begin|>",
        "minimax_m2": "<minimax:tool_call>",
        "openai": "to=functions.",
        "gemma4": "<|tool_call>",
        "functiongemma": "<start_function_call>",
        "olmo3": "<function_calls>",
        "seed_oss": "<seed:tool_call>",
        "longcat": "<longcat_tool_call>",
        "cohere_command3 cohere_command4": "<|START_ACTION|>",
        "apertus gigachat3 granite_20b_fc hy_v3 inkling internlm kimi_k3 minicpm5 minimax minimax_m3": "",
        f"phi4_mini_json solar_open2 step3 {RESPONSE_TEMPLATE}": "",
    }
)
_REASONING_PARSERS: dict[str, ReasoningFormat | str] = _by_name(
    {
        "deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 glm glm45 glm47 glm_moe_dsa holo2 k_exaone": THINK,
        "kimi_k2 kimi_k25 mimo minimax_m2 minimax_m2_append_think nano_v3 nemotron_v3 olmo3 poolside_v1": THINK,
        "qwen3 qwen3_5 step3 step3p5": THINK,
        "mistral": MISTRAL_THINK,
        "gemma4": THOUGHT_CHANNEL,
        "granite": ReasoningFormat("Here is my thought process:", "Here is my response:"),
        "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
        "openai_gptoss": "<|channel|>analysis",
        "cohere_command3 cohere_command4": "<|START_THINKING|>",
        "hunyuan_a13b hy_v3 inkling kimi_k3 minimax_m3 solar_open2": "",
    }
)


def named_call_format(name: str, learnt: ToolCallFormat | None) -> ToolCallFormat:
    """Returns the format that a value of `tool_parser` stands for.

    Args:
        name: The value.
        learnt: The format that the chat template writes. It is returned if it is a variant of the named one.

    Raises:
        OptionError: If the name is unknown, or stands for a format that only a chat template can teach.
    """
    named = _named("tool_parser", name, _TOOL_PARSERS)
    if isinstance(named, str):
        return _from_template("tool_parser", name, named, learnt)
    if learnt and named is MISTRAL and learnt.opening == named.opening:  # That name stands for several formats.
        return learnt
    if learnt and _outline(learnt) == _outline(named):
        return learnt
    return named


def _outline(call_format: ToolCallFormat) -> tuple[type, list[str]]:
    """Returns what the variants of a format share: the kind of body, and the pieces up to the first value."""
    start = call_format.begin + call_format.head
    match call_format.body:
        case JsonCall() as body:
            start += body.key_of(NAME)
        case XmlParameters() as body:
            start += body.string_begin
    return type(call_format.body), pieces(start)


def named_reasoning_format(name: str, learnt: ReasoningFormat | None) -> ReasoningFormat:
    """Does the same for a value of `reasoning_parser`."""
    named = _named("reasoning_parser", name, _REASONING_PARSERS)
    if isinstance(named, str):
        return _from_template("reasoning_parser", name, named, learnt)
    return named


def check_parser_names(tool_parser: str | None, reasoning_parser: str | None) -> None:
    """Raises `OptionError` if one of the two options has a value that is not known."""
    if tool_parser is not None:
        _named("tool_parser", tool_parser, _TOOL_PARSERS)
    if reasoning_parser is not None:
        _named("reasoning_parser", reasoning_parser, _REASONING_PARSERS)


def _named(option: str, name: str, known: dict[str, _Format]) -> _Format:
    key = name.lower().replace("-", "_")
    if key not in known:
        raise OptionError(
            f"{option}={name!r} is not supported.{suggestion(key, known)} Leave it unset, and the format is learnt from"
            " the chat template."
        )
    return known[key]


def _from_template(option: str, name: str, sign: str, learnt: _Format | None) -> _Format:
    if learnt is None or sign not in str(learnt):
        written = "none that can be read" if learnt is None else repr(str(learnt))
        raise OptionError(
            f"{option}={name!r} takes its format from the chat template, but this one writes {written}. Leave the"
            " option unset, or give a template that writes that format with --chat_template FILE."
        )
    return learnt

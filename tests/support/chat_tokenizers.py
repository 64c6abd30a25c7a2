"""Tokenizers with the markers of real model families, and templates that write calls as theirs do."""

import json

from tokenizers import AddedToken

from tests.support import tiny

_CHATML = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}CALL{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nTHINK{% endif %}"
)
_HERMES = (
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
)
_XML = (
    "<tool_call>\n<function={{ c.function.name }}>\n{% for key, value in c.function.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>"
)
_THINK = "{{ {true: '<think>\n', false: '<think>\n\n</think>\n\n'}.get(enable_thinking, '') }}"
_LLAMA = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
    "{{ m.content }}"
    "{{ raise_exception('Only one call.') if m.tool_calls and m.tool_calls | length > 1 }}"
    '{% for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}'
    "{% endfor %}{% endfor %}{{ '<|start_header_id|>assistant<|end_header_id|>' if add_generation_prompt }}"
)
_MISTRAL = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content }}CALLS{% endfor %}"
)
_ARRAY = "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}"
_NAMED = (
    "{{ '[THINK]' + m.reasoning_content + '[/THINK]' if m.reasoning_content }}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]"
    "{{ c.function.arguments | tojson }}{% endfor %}"
)
_QWEN_TOKENS = ["<|im_start|>", "<|im_end|>"], ["<tool_call>", "</tool_call>", "<think>", "</think>"]
_MISTRAL_TOKENS = ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"], []

# The template, the special tokens, and the other added tokens.
FAMILIES = {
    "qwen3": (_CHATML.replace("CALL", _HERMES).replace("THINK", _THINK), *_QWEN_TOKENS),
    "qwen3 in plain text": (_CHATML.replace("CALL", _HERMES).replace("THINK", _THINK), _QWEN_TOKENS[0], []),
    "qwen3.5": (_CHATML.replace("CALL", _XML).replace("THINK", _THINK), *_QWEN_TOKENS),
    "llama3": (_LLAMA, ["<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"], []),
    "mistral": (_MISTRAL.replace("CALLS", _ARRAY), *_MISTRAL_TOKENS),
    "ministral": (_MISTRAL.replace("CALLS", _NAMED), *_MISTRAL_TOKENS),
    "unknown": (tiny.TEMPLATE, [], []),
}
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"$ref": "#/$defs/Unit"}, "days": {"type": "integer"}},
    "required": ["city"],
    "$defs": {"Unit": {"enum": ["C", "F"]}},
}


def tokenizer(family):
    result = tiny.tokenizer()
    result.chat_template, special, added = FAMILIES[family]
    result.add_tokens([AddedToken(text, special=text in special, normalized=False) for text in special + added])
    return result


def tools(**options):
    functions = [{"name": "weather", "parameters": WEATHER}, {"name": "time"}]
    return [{"type": "function", "function": function | options} for function in functions]


def read(plan, pieces, prompt=(), is_complete=False):
    """The content, the reasoning and the calls that a stream of these pieces adds up to."""
    parser = plan.parser(list(prompt))
    content = ""
    reasoning = ""
    calls = []
    for number, piece in enumerate(pieces, 1):
        is_last = number == len(pieces)
        delta = parser.feed(piece, is_last, is_last and is_complete)
        content = content + delta.content
        reasoning = reasoning + delta.reasoning
        for call in delta.tool_calls:
            assert (call.index == len(calls)) == (call.id is not None) == (call.name is not None)
            if call.index == len(calls):
                calls.append((call.name, ""))
            calls[call.index] = (calls[call.index][0], calls[call.index][1] + call.arguments)
    return content, reasoning, calls


def both_ways(plan, text, prompt=(), is_complete=False):
    """What `read` gives for the whole text, which must be what it gives for one character at a time."""
    whole = read(plan, [text], prompt, is_complete)
    assert read(plan, [*text, ""], prompt, is_complete) == whole
    return whole


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]

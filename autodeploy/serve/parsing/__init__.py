"""Tool calls and reasoning: how a model writes them, how they are enforced, and how they are parsed from its text.

Start with `description.py`, which defines a format. `detection.py` and `learning.py` learn one from the model's chat
template, and `model_formats.py` weighs it against the names in `formats.py`. For each request, `answer_format.py` makes
from that format a grammar (`call_grammar.py`) and a parser. `reasoning_parser.py` splits off the reasoning, and leaves
the rest to `stream_parser.py`, or to `tokenizer_parsers.py` for a format that only the tokenizer declares.
"""

from autodeploy.serve.parsing.answer_format import AnswerFormat, AnswerPlan
from autodeploy.serve.parsing.deltas import AnswerParser, Delta, ToolCallDelta

__all__ = ["AnswerFormat", "AnswerParser", "AnswerPlan", "Delta", "ToolCallDelta"]

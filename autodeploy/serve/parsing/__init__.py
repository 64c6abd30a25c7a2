"""Tool calls and reasoning: how a model writes them, how they are enforced, and how they are parsed from its text.

Start with `answer_format.py`. It learns the model's formats from `detection.py`. For each request, it chooses a grammar
(built by `structural_tags.py`) and a parser. `reasoning_parser.py` splits off the reasoning, and leaves the rest to
`stream_parser.py` for the formats in `formats.py`, or to `tokenizer_parsers.py` for one that the tokenizer declares.
"""

from autodeploy.serve.parsing.answer_format import AnswerFormat, AnswerPlan
from autodeploy.serve.parsing.deltas import AnswerParser, Delta, ToolCallDelta

__all__ = ["AnswerFormat", "AnswerParser", "AnswerPlan", "Delta", "ToolCallDelta"]

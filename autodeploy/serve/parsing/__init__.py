"""Tool calls and reasoning: how a model writes them, how they are enforced, and how they are read from its text."""

from autodeploy.serve.parsing.answer_format import AnswerFormat, AnswerPlan
from autodeploy.serve.parsing.deltas import AnswerParser, Delta, ToolCallDelta

__all__ = ["AnswerFormat", "AnswerParser", "AnswerPlan", "Delta", "ToolCallDelta"]

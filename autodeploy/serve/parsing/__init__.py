"""Tool calls and reasoning: how a model writes them, how they are enforced, and how they are read from its text."""

from autodeploy.serve.parsing.deltas import AnswerParser, Delta, ToolCallDelta
from autodeploy.serve.parsing.plan import AnswerFormat, AnswerPlan

__all__ = ["AnswerFormat", "AnswerParser", "AnswerPlan", "Delta", "ToolCallDelta"]

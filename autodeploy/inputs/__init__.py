"""Turns a prompt into token ids and image tensors."""

from autodeploy.inputs.processor import ADInputProcessor, InputProcessor, Prompt

__all__ = ["ADInputProcessor", "InputProcessor", "Prompt"]

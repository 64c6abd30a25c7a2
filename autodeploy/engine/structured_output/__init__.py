"""Compiles JSON schemas, regular expressions and grammars for llguidance."""

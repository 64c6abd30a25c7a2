"""Rewrites a JSON schema that llguidance refuses into one that it takes, and that the same values fit.

`reader.py` brings the schema into one dialect. `rewriter.py` replaces the keywords that llguidance lacks, with the help
of `disjointness.py` and `negation.py`. `patterns.py` translates regular expressions.
"""

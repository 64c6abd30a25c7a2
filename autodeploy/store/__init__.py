"""Artifacts and the compile cache on disk. Both have one format, which docs/artifacts.md describes."""

"""Artifacts and the compile cache on disk. Both have one format, which docs/features/artifacts.md describes."""

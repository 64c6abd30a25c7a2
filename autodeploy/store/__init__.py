"""Deployments on disk: artifacts, and the cache in the same format. docs/artifacts.md describes it."""

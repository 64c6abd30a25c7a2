"""The OpenAI-compatible server. docs/server.md describes it."""

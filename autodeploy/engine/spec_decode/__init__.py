"""Speculative decoding: draft tokens are proposed cheaply, and one step of the model verifies them together."""

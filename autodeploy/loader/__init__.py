"""Start-up: from a factory to a verified `LoadedModel`."""

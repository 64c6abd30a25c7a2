"""The options of an engine, and the parameters of a request."""

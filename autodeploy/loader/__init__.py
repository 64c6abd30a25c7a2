"""Start-up: turns a factory into a verified `LoadedModel`. Begin at `load.py`."""

"""GGUF, the format of llama.cpp. This package is imported only for such a model, since it needs the package `gguf`."""

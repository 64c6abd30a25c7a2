"""TensorRT-LLM puts this folder first on sys.path, so it must hold nothing but the plug-in."""

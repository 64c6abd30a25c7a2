"""The request API behind `LLM`: generation, results and LoRA adapters."""

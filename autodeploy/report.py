"""What happened when a model was deployed."""

from dataclasses import dataclass, field


@dataclass
class Report:
    model: str
    mode: str = "graph"
    backend: str = ""  # "cpu" or "cuda".
    kernels: str = ""  # The set of kernels that runs, or "pytorch".
    verified: bool = False
    max_logprob_error: float | None = None
    weight_dtype: str = ""
    kv_cache_dtype: str = ""
    kv_cache_tokens: int = 0
    max_seq_len: int = 0
    vocab_size: int = 0
    threads: int = 0
    matches: dict[str, int] = field(default_factory=dict)  # By pass.
    pytorch_ops: dict[str, int] = field(default_factory=dict)  # The ops of a step that have no kernel, with counts.
    seconds: dict[str, float] = field(default_factory=dict)  # By stage of the start.
    memory: dict[str, int] = field(default_factory=dict)  # Bytes. The KV cache's are an upper bound on a CPU.
    layer_before: list[str] = field(default_factory=list, repr=False)  # One layer, as captured.
    layer_after: list[str] = field(default_factory=list, repr=False)

    def __str__(self) -> str:
        def listed(entries: dict[str, str | int]) -> str:
            return ", ".join(f"{name} {value}" for name, value in entries.items() if value) or "none"

        lines = {
            "model": self.model,
            "mode": self.mode,
            "backend": f"{self.backend}, {self.kernels} kernels, {self.threads} threads",
            "verified": f"yes, largest logprob error {self.max_logprob_error:.2g}" if self.verified else "no",
            "weights": self.weight_dtype,
            "KV cache": f"{self.kv_cache_dtype}, {self.kv_cache_tokens:,} tokens",
            "max_seq_len": f"{self.max_seq_len:,}",
            "matches": listed({**self.matches}),
            "left to PyTorch": listed({**self.pytorch_ops}),
            "seconds": listed({name: f"{value:.2f}" for name, value in self.seconds.items()}),
            "memory": listed({name: size_text(value) for name, value in self.memory.items()}),
        }
        return "\n".join(f"{name:<16}{value}" for name, value in lines.items())


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"

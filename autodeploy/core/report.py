"""What happened when a model was deployed."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Note:
    """A message for the log about a size that start-up has lowered."""

    level: int  # As in `logging`.
    text: str


@dataclass
class RankReport:
    rank: int
    host: str
    pid: int
    device: str
    threads: int
    weight_bytes: int

    def __str__(self) -> str:
        device = f"{self.threads} threads" if self.device == "cpu" else self.device
        return f"{self.host}, process {self.pid}, {device}, weights {size_text(self.weight_bytes)}"


@dataclass
class Report:
    model: str
    mode: str = "graph"  # Or "transformers".
    fallback_reason: str | None = None  # Why mode="auto" did not end in graph mode.
    origin: str = "capture"  # Or "cache" or "artifact": where the plan has come from.
    backend: str = ""  # "cpu" or "cuda".
    kernels: str = ""  # The set of kernels that runs, or "pytorch".
    verified: bool = False
    max_logprob_error: float | None = None
    takes_images: bool = False
    speculation: str | None = None  # What makes drafts, and how long they may be.
    weight_dtype: str = ""
    quantization: str | None = None
    quantization_error: dict[str, float] | None = None  # Against the float model, on random tokens.
    kv_cache_dtype: str = ""
    kv_cache_tokens: int = 0
    window: int | None = None  # Blocks that lie further back than so many tokens are freed.
    prefix_reuse: bool = False
    no_prefix_reuse_reason: str | None = None
    uses_module_cache: bool = False  # In transformers mode. Without it, each step computes its whole sequence again.
    module_cache_fault: str | None = None  # Why that cache is not used, or is continued only a token at a time.
    max_batch_size: int = 0
    max_seq_len: int = 0
    vocab_size: int = 0
    threads: int = 0
    ranks: list[RankReport] = field(default_factory=list)  # Of all replicas, in order. Other sizes here are rank 0's.
    transport: str | None = None  # What carries tensors between the ranks of a replica.
    sharded: dict[str, int] = field(default_factory=dict)  # The blocks that are split over them, with counts.
    replicated: dict[str, int] = field(default_factory=dict)  # The matrices that each holds whole, with their sizes.
    matches: dict[str, int] = field(default_factory=dict)  # By pass.
    pytorch_ops: dict[str, int] = field(default_factory=dict)  # The ops of a step that have no kernel, with counts.
    seconds: dict[str, float] = field(default_factory=dict)  # By stage of the start.
    memory: dict[str, int] = field(default_factory=dict)  # Bytes. The KV cache's are an upper bound on a CPU.
    layer_before: list[str] = field(default_factory=list, repr=False)  # One layer, as captured.
    layer_after: list[str] = field(default_factory=list, repr=False)
    # Where activations are narrower than float32, the two parts of verification.
    float32_logprob_error: float | None = None  # The largest, with the same plan and weights run in float32.
    relative_kl: float | None = None  # The KL divergence from that run, in units of what rounding alone causes.

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Adds the time of the block to `seconds`."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start
        logger.info("%s took %.2f s", name, self.seconds[name])

    def __str__(self) -> str:
        def listed(entries: dict[str, str | int]) -> str:
            return ", ".join(f"{name} {value}" for name, value in entries.items() if value) or "none"

        is_graph = self.mode == "graph"
        module_cache = ["used" if self.uses_module_cache else "not used", self.module_cache_fault]
        lines = {
            "model": self.model,
            "mode": self.mode + f", from the {self.origin}" * (self.origin != "capture"),
            "fell back": self.fallback_reason and f"because {self.fallback_reason}",
            "backend": f"{self.backend}, {self.kernels} kernels, {self.threads} threads",
            **{f"rank {rank.rank}": rank for rank in self.ranks if self.ranks[1:]},
            "sharded": self.transport and f"{listed({**self.sharded})}; joined by {self.transport}",
            "replicated": self.transport and listed({name: f"({size:,})" for name, size in self.replicated.items()}),
            "verified": f"yes, largest logprob error {self.max_logprob_error:.2g}" if self.verified else "no",
            "in float32": self.relative_kl is not None
            and (
                f"largest logprob error {self.float32_logprob_error:.2g};"
                f" the KL divergence from that run is {self.relative_kl:.2g} times what rounding explains"
            ),
            "images": self.takes_images and "taken, and verified",
            "speculation": self.speculation,
            "weights": self.quantization or self.weight_dtype,
            "against floats": ", ".join(
                f"{name} {value:.2g}" for name, value in (self.quantization_error or {}).items()
            ),
            "KV cache": f"{self.kv_cache_dtype}, {self.kv_cache_tokens:,} tokens",
            "window": self.window and f"{self.window:,} tokens, behind which blocks are freed",
            "module's cache": not is_graph and "; ".join(filter(None, module_cache)),
            "prefix reuse": "on" if self.prefix_reuse else f"off, because {self.no_prefix_reuse_reason}",
            "max_batch_size": self.max_batch_size,
            "max_seq_len": f"{self.max_seq_len:,}",
            "matches": is_graph and listed({**self.matches}),
            "left to PyTorch": listed({**self.pytorch_ops}) if is_graph else "the whole model",
            "seconds": listed({name: f"{value:.2f}" for name, value in self.seconds.items()}),
            "memory": listed({name: size_text(value) for name, value in self.memory.items() if value}),
        }
        return "\n".join(f"{name:<16}{value}" for name, value in lines.items() if value)


def size_text(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"

"""The report that tells the user how a model was loaded."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from autodeploy.utils import progress

logger = logging.getLogger(__name__)

_STAGES = {
    "build": "Reading the model's config",
    "capture": "Capturing the graph",
    "passes": "Rewriting the graph",
    "quantize": "Quantizing the weights",
    "reference": "Running the model's own code",
    "load": "Loading the weights",
    "cache": "Allocating the KV cache",
    "verify": "Verifying the logits",
    "pictures": "Preparing for images",
    "speculation": "Preparing for drafts",
    "store": "Writing the compile cache",
}
_Rows = dict[str, object]  # Of the printed table, by label. A row with no value is left out.


@dataclass(frozen=True)
class Note:
    """A message for the log about a size that start-up has lowered."""

    level: int  # As in `logging`.
    text: str


@dataclass
class RankReport:
    """Where one rank runs, and how much of the weights it holds."""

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
    """How a model was loaded and verified. It is `LLM.report`, and prints as a table.

    Start-up only writes it, so changing it has no effect on the engine.
    """

    model: str
    mode: str = "graph"  # Or "transformers".
    fallback_reason: str | None = None  # Why mode="auto" did not end in graph mode.
    origin: str = "capture"  # Or "cache" or "artifact": where the graph has come from.
    backend: str = ""  # "cpu" or "cuda".
    kernels: str = ""  # The set of kernels that runs, or "pytorch".
    verified: bool = False
    max_logprob_error: float | None = None
    takes_images: bool = False
    speculation: str | None = None  # What makes drafts, and how long they may be.
    weight_dtype: str = ""
    quantization: str | None = None
    quantization_error: dict[str, float] | None = None  # Against the float model.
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
    sharded: dict[str, int] = field(default_factory=dict)  # The kinds of layer that are split over them, with counts.
    replicated: dict[str, int] = field(default_factory=dict)  # The matrices that each holds whole, with their sizes.
    matches: dict[str, int] = field(default_factory=dict)  # By pass.
    pytorch_ops: dict[str, int] = field(default_factory=dict)  # The ops of a step that have no kernel, with counts.
    seconds: dict[str, float] = field(default_factory=dict)  # By stage of start-up.
    memory: dict[str, int] = field(default_factory=dict)  # Bytes. The KV cache's are an upper bound on a CPU.
    layer_before: list[str] = field(default_factory=list, repr=False)  # One layer, as captured.
    layer_after: list[str] = field(default_factory=list, repr=False)
    # Where activations are narrower than float32, the two parts of verification.
    float32_logprob_error: float | None = None  # The largest, with the same plan and weights run in float32.
    relative_kl: float | None = None  # The KL divergence from that run, in units of what rounding alone causes.
    vision_kernels: dict[str, int] = field(default_factory=dict)  # What the kernels run of the encoder, with counts.
    vision_fallback_reason: str | None = None  # Why they run none of it, in graph mode.

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Shows that a stage runs, and adds the time that the `with` block takes to `seconds[name]`."""
        start = time.perf_counter()
        description = _STAGES.get(name, name)
        if name not in self.seconds:
            logger.info("%s.", description)
        try:
            with progress.stage(description):
                yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start
        logger.info("%s took %.2f s", name, self.seconds[name])

    def __str__(self) -> str:
        rows = self._mode_rows() | self._rank_rows() | self._verification_rows() | self._size_rows()
        if self.mode == "graph":
            rows["matches"] = _listed(self.matches)
            rows["left to PyTorch"] = _listed(self.pytorch_ops)
        else:
            rows["left to PyTorch"] = "the whole model"
        rows["seconds"] = _listed({name: f"{seconds:.2f}" for name, seconds in self.seconds.items()})
        rows["memory"] = _listed({name: size_text(size) for name, size in self.memory.items() if size})
        return "\n".join(f"{name:<16}{text}" for name, text in rows.items() if text)

    def _mode_rows(self) -> _Rows:
        rows: _Rows = {"model": self.model, "mode": self.mode}
        if self.origin != "capture":
            rows["mode"] = f"{self.mode}, from the {self.origin}"
        if self.fallback_reason:
            rows["fell back"] = f"because {self.fallback_reason}"
        rows["backend"] = f"{self.backend}, {self.kernels} kernels, {self.threads} threads"
        return rows

    def _rank_rows(self) -> _Rows:
        rows: _Rows = {}
        if len(self.ranks) > 1:
            rows = {f"rank {rank.rank}": rank for rank in self.ranks}
        if self.transport:
            rows["sharded"] = f"{_listed(self.sharded)}; joined by {self.transport}"
            rows["replicated"] = _listed({name: f"({size:,})" for name, size in self.replicated.items()})
        return rows

    def _verification_rows(self) -> _Rows:
        rows: _Rows = {"verified": "no"}
        if self.verified:
            rows["verified"] = f"yes, largest logprob error {self.max_logprob_error:.2g}"
        if self.relative_kl is not None:
            rows["in float32"] = (
                f"largest logprob error {self.float32_logprob_error:.2g};"
                f" the KL divergence from that run is {self.relative_kl:.2g} times what rounding explains"
            )
        if self.takes_images:
            rows["images"] = "taken, and verified"
        if self.vision_kernels:
            rows["vision encoder"] = f"on the kernels: {_listed(self.vision_kernels)}"
        elif self.vision_fallback_reason:
            rows["vision encoder"] = f"in PyTorch, because {self.vision_fallback_reason}"
        rows["speculation"] = self.speculation
        rows["weights"] = self.quantization or self.weight_dtype
        if self.quantization_error:
            rows["against floats"] = ", ".join(f"{name} {error:.2g}" for name, error in self.quantization_error.items())
        return rows

    def _size_rows(self) -> _Rows:
        rows: _Rows = {"KV cache": f"{self.kv_cache_dtype}, {self.kv_cache_tokens:,} tokens"}
        if self.window:
            rows["window"] = f"{self.window:,} tokens, behind which blocks are freed"
        if self.mode != "graph":
            module_cache = "used" if self.uses_module_cache else "not used"
            if self.module_cache_fault:
                module_cache += f"; {self.module_cache_fault}"
            rows["module's cache"] = module_cache
        rows["prefix reuse"] = "on" if self.prefix_reuse else f"off, because {self.no_prefix_reuse_reason}"
        rows["max_batch_size"] = self.max_batch_size
        rows["max_seq_len"] = f"{self.max_seq_len:,}"
        return rows


def size_text(size: float) -> str:
    """Returns a number of bytes as text, such as "1.5 GiB"."""
    if size >= 2**30:
        return f"{size / 2**30:,.1f} GiB"
    return f"{size / 2**20:,.1f} MiB"


def _listed(entries: Mapping[str, object]) -> str:
    """Returns "name value, name value" for the entries whose value is not 0."""
    return ", ".join(f"{name} {value}" for name, value in entries.items() if value) or "none"

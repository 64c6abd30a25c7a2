"""The messages between rank 0 and the driver of another data-parallel replica."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autodeploy.config.sampling_params import SamplingParams
from autodeploy.core.counters import Counters
from autodeploy.core.outputs import CompletionOutput, EngineOutput, Logprob
from autodeploy.core.report import RankReport, Report
from autodeploy.distributed.messages import protocol
from autodeploy.distributed.placement import RankPlacement
from autodeploy.distributed.rendezvous import RendezvousInfo
from autodeploy.engine.bad_words import BadWords
from autodeploy.engine.commands import (
    Command,
    LoadVisionEncoder,
    RefuseRequests,
    ResetPrefixCache,
    Sleep,
    WakeUp,
    WriteWeights,
)
from autodeploy.engine.multimodal.inputs import MultimodalInputs, Tile
from autodeploy.engine.stop_strings import StopStrings
from autodeploy.errors import AutoDeployError
from autodeploy.ops.lora import Adapter, LoraWeights
from autodeploy.ops.pooling import PoolingState
from autodeploy.quantization.quantized_weight import QuantizedWeight

# Loading.


@dataclass
class LoadReplica:
    """Has the rank load the same model as rank 0, with workers of its own. It replies with `ReplicaReady`."""

    args: dict[str, Any]  # As `LlmArgs.to_data` gives them.
    factory_module: str  # Importing it registers the model's factory.
    tokenizer_files: dict[str, bytes]  # Of a tokenizer that was given as an object, by their names.
    placements: list[RankPlacement]  # Of the replica's ranks, with its driver first.


@dataclass
class WorkersWanted:
    """A replica's notification that it waits for these ranks. Only rank 0 can tell them, as it alone is connected."""

    ranks: list[int]
    rendezvous: RendezvousInfo


@dataclass
class ReplicaReady:
    """What rank 0 needs to check that a replica has loaded the same model."""

    report: Report
    max_num_tokens: int
    logits: Tensor  # As `fingerprint_logits` gives them.


# Serving.


@dataclass
class RemoteRequest:
    """A `Request` on its way to a replica. That has its own callback, detokenizer and compiled grammar."""

    id: int
    prompt: list[int]
    params: SamplingParams
    max_length: int
    salt: bytes
    streaming: bool
    needs_text: bool
    end_ids: frozenset[int]
    stop_ids: frozenset[int]
    stop_words: StopStrings | None
    bad_words: BadWords | None
    bias: Tensor | None
    mm_inputs: MultimodalInputs | None
    grammar_source: str | None  # In Lark's syntax.
    adapter_digest: bytes | None
    adapter: Adapter | None  # Left out if the replica still has the one with that digest.
    pooling: PoolingState | None
    is_bidirectional: bool
    token_types: list[int] | None


@dataclass
class Submit:
    """Hands requests to the replica's engine. Their results come back as `Output`."""

    requests: list[RemoteRequest]


@dataclass
class Output:
    """A replica's notification of what a step has made for one request."""

    request_id: int
    output: EngineOutput


@dataclass
class Abort:
    """Cancels a request."""

    request_id: int


@dataclass
class ReadCounters:
    """Asks for the replica's `Counters`."""


@dataclass
class DrainStats:
    """Asks for the replica's `Stats`."""


@dataclass
class Stats:
    """The records of the steps that a replica has run since it was last asked."""

    records: list[dict[str, Any]]


@dataclass
class QueueCommand:
    """Gives the replica one of the commands that the next `RunCommands` runs."""

    command: Command


@dataclass
class RunCommands:
    """Has the replica's engine run the queued commands once it is idle. It then notifies with `CommandsDone`."""


@dataclass
class CommandsDone:
    """A replica's notification that its engine has run the commands, or has refused one and goes on."""

    error: AutoDeployError | None


REPLICA_PROTOCOL = protocol(
    LoadReplica,
    WorkersWanted,
    ReplicaReady,
    Submit,
    Output,
    Abort,
    ReadCounters,
    Counters,
    DrainStats,
    Stats,
    QueueCommand,
    RunCommands,
    CommandsDone,
    # What those hold.
    Adapter,
    BadWords,
    CompletionOutput,
    EngineOutput,
    LoadVisionEncoder,
    Logprob,
    LoraWeights,
    MultimodalInputs,
    PoolingState,
    QuantizedWeight,
    RankPlacement,
    RankReport,
    RefuseRequests,
    RemoteRequest,
    RendezvousInfo,
    Report,
    ResetPrefixCache,
    SamplingParams,
    Sleep,
    StopStrings,
    Tile,
    WakeUp,
    WriteWeights,
)

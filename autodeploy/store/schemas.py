"""The schemas of the JSON files of formats 1 to 3.

Every field here is a key on disk. Released artifacts hold these keys, so none may be renamed, and a new one needs a
default. The classes that the rest of the code uses are converted to and from these, and can change freely.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, RootModel, model_validator

from autodeploy.quantization.kinds import Kind

Count = Annotated[int, Field(strict=True, gt=0)]


class FormatHeader(BaseModel):
    """The one key of `autodeploy.json` that every format has. It is read first, as the others may differ."""

    format: int


class FileSummary(BaseModel):
    """The size and checksum of one file."""

    bytes: int
    crc32: int


class Manifest(FormatHeader):
    """`autodeploy.json`: where the folder came from, and the files that it holds."""

    model_config = ConfigDict(extra="allow")

    # These only describe the folder, so no value of theirs keeps it from opening.
    written_by: Any = None
    model: Any = None
    revision: Any = None
    quantization: Any = None
    verification: Any = None

    files: dict[str, FileSummary]


class WeightEntry(BaseModel):
    """Where one weight is stored. Only a quantized weight has more than `file`."""

    file: str
    kind: Kind | None = None  # The quantization type.
    transposed: bool | None = None
    fields: list[str] | None = None  # Its tensors, each of which is stored as "<weight name>:<field>".

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if self.kind is not None and (self.transposed is None or self.fields is None):
            raise ValueError("a quantized weight needs 'transposed' and 'fields'")
        return self


class WeightIndex(RootModel[dict[str, WeightEntry]]):
    """`weights.json`: an entry for each weight, by its name in the state dict."""


class CacheRecord(BaseModel, extra="forbid"):
    """A `CacheSpec`."""

    heads: int
    key_dim: int
    value_dim: int
    window: int | None = None


class PlanRecord(BaseModel):
    """The result of `Plan.to_data`."""

    # Each is [op, shape, dtype, arguments]. `Plan.from_data` checks that form as it builds the nodes, and the backends
    # check the arguments. Copying thousands of nodes here as well would make reading a large plan half as slow again.
    nodes: list[Any]
    caches: list[CacheRecord]
    max_positions: int | None
    states: list[list[int]]
    coded: dict[str, str]
    is_two_way: bool


class ProbeRecord(BaseModel):
    """A `Probe`."""

    token_ids: list[list[int]]
    steps: list[list[tuple[int, int, int]]]  # For each chunk of each step: its sequence, start and stop.

    @model_validator(mode="after")
    def _check_chunks(self) -> Self:
        if not any(self.steps):
            raise ValueError("the probe runs no tokens")
        for step in self.steps:
            for sequence, start, stop in step:
                if not 0 <= start < stop <= len(self.token_ids[sequence]):
                    raise ValueError("the probe runs over tokens that it does not have")
        return self


class GraphRecord(BaseModel, extra="forbid"):
    """An `ExportedGraph`, without its tensors."""

    plan: PlanRecord
    transposed: list[str]
    matches: dict[str, Any]  # Whatever each pass returned, which is not checked for a user's pass.
    layer_before: list[str]
    probe: ProbeRecord
    rounding: str | None = None
    adapted: list[str] = Field(default_factory=list)


class ModelRecord(BaseModel, extra="forbid"):
    """`blueprint.json`: an `ExportedModel`, without its tensors."""

    dtype: Literal["float64", "float32", "float16", "bfloat16"]
    num_weights: Count
    position_axes: Count
    max_positions: Count | None
    has_vision: bool
    names: dict[str, str]
    quantization: str | None
    graph: GraphRecord | None

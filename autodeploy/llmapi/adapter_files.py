"""Reads a LoRA adapter from its files, and notices when they change."""

from dataclasses import dataclass
from pathlib import Path

import torch

from autodeploy.errors import OptionError
from autodeploy.factories import lora
from autodeploy.factories.adapter_keys import AdapterKeys
from autodeploy.factories.weight_source import WeightSource
from autodeploy.ops.lora import Adapter
from autodeploy.store import hub


@dataclass
class AdapterFiles:
    """An adapter, with the state of its files when it was read."""

    folder: Path
    file_stamps: list[tuple[int, int]]
    adapter: Adapter

    @property
    def num_bytes(self) -> int:
        return lora.num_bytes(self.adapter)

    def have_changed(self) -> bool:
        """Whether the folder holds other files now. Having been deleted is no change."""
        file_stamps = _file_stamps(self.folder)
        return bool(file_stamps) and file_stamps != self.file_stamps


@torch.no_grad()
def read_adapter(path: str, source: WeightSource, max_rank: int | None) -> AdapterFiles:
    """Reads the adapter in a folder or on the Hub, and checks that it fits the base model."""
    folder = hub.fetch_files(path, lora.CONFIG, lora.WEIGHT_FILES).absolute()

    def read_base(name: str) -> torch.Tensor:
        source.check_unchanged()
        return source.read_original(name)

    file_stamps = _file_stamps(folder)
    keys = AdapterKeys(source.factory, source.exported.names)
    adapter = lora.read_adapter(folder, keys, source.lora_targets, read_base, source.quant_types)
    if max_rank:
        rank = max(len(change.down) for change in adapter.changes.values())
        if rank > max_rank:
            raise OptionError(f"The adapter {path!r} has rank {rank}. Raise lora_config.max_lora_rank, or unset it.")
    return AdapterFiles(folder, file_stamps, adapter)


def _file_stamps(folder: Path) -> list[tuple[int, int]]:
    """Returns the size and the time of the last change of each of an adapter's files."""
    stamps = []
    for name in (lora.CONFIG, *lora.WEIGHT_FILES):
        file = folder / name
        if file.exists():
            status = file.stat()
            stamps.append((status.st_size, status.st_ctime_ns))
    return stamps

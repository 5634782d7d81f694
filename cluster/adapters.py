"""The record of a model's LoRA adapters, which its replicas follow and its gateways route by."""

import pickle
from dataclasses import dataclass
from typing import NamedTuple

from cluster.ray_support.core import read_record, write_record
from engine.protocol.adapters import AdapterCard


class Entry(NamedTuple):
    card: AdapterCard
    key: str | None  # The keeper's. One of `lora_modules` has none: each replica reads it itself.


@dataclass(frozen=True)
class AdapterRecord:
    number: int  # Of the loads and unloads so far.
    entries: dict[str, Entry]  # By name.

    @property
    def keys(self) -> set[str]:
        return {entry.key for entry in self.entries.values() if entry.key}


def read_adapters(origin: str) -> AdapterRecord | None:
    """None while a deployment has just its `lora_modules`."""
    record = read_record(f"{origin}-adapters")
    return pickle.loads(record) if record else None


def write_adapters(origin: str, record: AdapterRecord) -> None:
    write_record(f"{origin}-adapters", pickle.dumps(record))

"""The record of a model's LoRA adapters, which its replicas follow and its gateways route by."""

import pickle
from dataclasses import dataclass, replace
from typing import NamedTuple

from cluster.ray_support.core import read_record, settle_record, write_record
from engine.config import EngineConfig
from engine.lora_modules import LoraModule
from engine.models.checkpoint.source import pin_newest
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


def agree_on_modules(origin: str, config: EngineConfig) -> EngineConfig:
    """A deployment's first replica pins the Hub names of `lora_modules` for all."""
    if not (modules := config.first_adapters):
        return config
    key = f"{origin}-modules"
    if (record := read_record(key)) is None:
        pinned = [LoraModule(m.name, pin_newest(m.path), m.base_model_name).entry for m in modules]
        record = settle_record(key, pickle.dumps(pinned))
    return replace(config, lora_modules=pickle.loads(record))


def agree_on_cards(origin: str, cards: dict[str, AdapterCard]) -> dict[str, AdapterCard]:
    """What the deployment's first replica found in `lora_modules`."""
    return pickle.loads(settle_record(f"{origin}-cards", pickle.dumps(cards))) if cards else {}


def write_adapters(origin: str, record: AdapterRecord) -> None:
    write_record(f"{origin}-adapters", pickle.dumps(record))

"""The calls that load and unload LoRA adapters, under vLLM's names."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from engine.errors import RequestError
from engine.lora import LoRARequest
from engine.models.checkpoint.peft import adapter_of_tensors, read_adapter
from engine.protocol.adapters import AdapterCard
from engine.protocol.commands import Command, ListAdapters, LoadAdapter, UnloadAdapter
from engine.protocol.messages import Request

LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class AdapterControls(ABC):
    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Load an adapter before its first request. False if it was there, and was left alone."""
        if command := load_command(lora_request, self._cards()):
            self._control(command)
        return command is not None

    def remove_lora(self, lora_id: int) -> bool:
        """Requests that have the adapter end first. False if none has this id."""
        names = [card.name for card in self._cards() if card.id == lora_id]
        for name in names:
            self._control(UnloadAdapter(name))
        return bool(names)

    def list_loras(self) -> set[int]:
        return {card.id for card in self._cards() if card.id is not None}

    def _adapted(self, requests: Sequence[Request], given: LoRARequests) -> list[Request]:
        """A call's requests, with one adapter for all or one each. It loads those that it lacks."""
        names = self._adapter_names(given, len(requests))
        return [
            request if name is None else replace(request, adapter=name)
            for request, name in zip(requests, names, strict=True)
        ]

    def _adapter_names(self, given: LoRARequests, count: int) -> list[str | None]:
        each = given if isinstance(given, list | tuple) else [given] * count
        if len(each) != count:
            raise RequestError(f"got {len(each)} lora_request for {count} prompts", "lora_request")
        distinct = dict.fromkeys(checked(entry) for entry in each if entry is not None)
        names = {entry.name for entry in distinct}
        ids = {entry.adapter_id for entry in distinct}
        identities = {(entry.name, entry.adapter_id, entry.path) for entry in distinct}
        if not len(names) == len(ids) == len(identities):
            raise RequestError("each adapter needs a name and an id of its own", "lora_request")
        for entry in distinct:
            self.add_lora(entry)
        return [None if entry is None else checked(entry).name for entry in each]

    def _cards(self) -> list[AdapterCard]:
        return self._control(ListAdapters()).cards

    @abstractmethod
    def _control(self, command: Command) -> Any: ...


def checked(given: Any) -> LoRARequest:
    if not isinstance(given, LoRARequest):
        message = f"lora_request must be an engine.LoRARequest; got {type(given).__name__}"
        raise RequestError(message, "lora_request")
    return given


def is_loaded(wanted: LoRARequest, cards: Iterable[AdapterCard]) -> bool:
    """As in vLLM, an id stands for its weights: they are not read again unless that is asked."""
    identity = wanted.name, wanted.adapter_id, wanted.path
    is_known = any((card.name, card.id, card.path) == identity for card in cards)
    return is_known and not wanted.load_inplace


def load_command(wanted: LoRARequest, cards: Sequence[AdapterCard]) -> LoadAdapter | None:
    """Reads the adapter, unless it is loaded. A known name with a new id is a new version of it."""
    if is_loaded(checked(wanted), cards):
        return None
    name, id = wanted.name, wanted.adapter_id
    if wanted.path:
        adapter = read_adapter(name, wanted.path, id)
    else:
        adapter = adapter_of_tensors(name, wanted.peft_config, wanted.lora_tensors, id)
    is_new_id = all(card.id != id for card in cards)
    return LoadAdapter(adapter, replaces=wanted.load_inplace or is_new_id)

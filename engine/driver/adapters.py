"""The loaded LoRA adapters: which names they go by, and whether they lie in memory or in a file.

The driver keeps each one's weights, so new ranks get what the old ones had, whatever has become of
the adapter's own files.
"""

import logging
import pickle
import tempfile
from collections.abc import Collection, Container
from dataclasses import dataclass, replace
from itertools import count
from typing import IO

from msgspec.structs import replace as replace_fields

from engine.config import EngineConfig
from engine.errors import EngineError, RequestError, UnknownAdapterError, WeightsChangedError
from engine.protocol.adapters import NO_ADAPTER, Adapter, AdapterCard, AdapterWeights, Roster
from engine.protocol.commands import DropAdapter, HoldAdapter, LoadAdapter, UnloadAdapter
from engine.protocol.messages import Request
from engine.protocol.steps import Step, Workers, WorkersLost

log = logging.getLogger("quire")
USUAL_IN_MEMORY = 16


class Shelf:
    """Adapters' weights by number. The least recently used go to files that have no name."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._in_memory: dict[int, AdapterWeights] = {}  # The latest used comes last.
        self._files: dict[int, IO[bytes]] = {}
        self._with_ranks: set[int] = set()

    def put(self, number: int, weights: AdapterWeights, workers: Workers) -> str | None:
        """Returns why the ranks can't take it, if so."""
        if refusal := workers.control(HoldAdapter(number, weights)).refusal:
            return refusal
        self._in_memory[number] = weights
        self._with_ranks.add(number)
        return None

    def supply(self, numbers: Collection[int], workers: Workers) -> None:
        """See that the ranks hold these, and that no more are in memory than there is room for."""
        for number in numbers:
            if file := self._files.pop(number, None):
                with file:
                    file.seek(0)
                    self._in_memory[number] = pickle.load(file)
            weights = self._in_memory[number] = self._in_memory.pop(number)
            if number not in self._with_ranks and (refusal := self.put(number, weights, workers)):
                raise WorkersLost(f"the ranks no longer take an adapter: {refusal}")
        while len(self._in_memory) > self._room:
            self._put_away(next(iter(self._in_memory)), workers)

    def discard(self, number: int, workers: Workers) -> None:
        self._in_memory.pop(number, None)
        if file := self._files.pop(number, None):
            file.close()
        self._take_from_ranks(number, workers)

    def note_loss(self) -> None:
        self._with_ranks.clear()

    def _put_away(self, number: int, workers: Workers) -> None:
        try:
            file = tempfile.TemporaryFile(prefix="quire-")  # noqa: SIM115
            pickle.dump(self._in_memory[number], file, pickle.HIGHEST_PROTOCOL)
            file.flush()
        except OSError as error:
            log.warning("An adapter stays in memory, beyond max_cpu_loras: %s", error)
            self._room += 1
            return
        self._files[number] = file
        del self._in_memory[number]
        self._take_from_ranks(number, workers)

    def _take_from_ranks(self, number: int, workers: Workers) -> None:
        if number in self._with_ranks:
            self._with_ranks.remove(number)
            workers.control(DropAdapter(number))


@dataclass(frozen=True)
class Loaded:
    card: AdapterCard
    number: int


class Adapters:
    def __init__(self, config: EngineConfig) -> None:
        self._shelf = Shelf(config.max_cpu_loras or max(config.max_loras, USUAL_IN_MEMORY))
        self.retired: list[int] = []  # They have lost their name, and requests may still use them.
        self._config = config
        self._by_name: dict[str, Loaded] = {}
        self._numbers = count(NO_ADAPTER + 1)

    @property
    def roster(self) -> Roster:
        return Roster([loaded.card for loaded in self._by_name.values()])

    def obey(self, command: LoadAdapter | UnloadAdapter, workers: Workers) -> None:
        if isinstance(command, LoadAdapter):
            self._load(command.adapter, workers, replaces=command.replaces)
        else:
            self._unload(command.name)

    def supply(self, step: Step, workers: Workers) -> None:
        """Before the step is sent."""
        if step.adapters is not None:
            self._shelf.supply(set(step.adapters.tolist()) - {NO_ADAPTER}, workers)

    def note_loss(self) -> None:
        self._shelf.note_loss()

    def discard_retired(self, in_use: Container[int], workers: Workers) -> None:
        for number in [number for number in self.retired if number not in in_use]:
            self.retired.remove(number)
            self._shelf.discard(number, workers)

    def refusal(self, request: Request) -> EngineError | None:
        if request.adapter is None:
            return None
        if (loaded := self._by_name.get(request.adapter)) is None:
            return UnknownAdapterError(_unknown(request.adapter))
        if request.adapter_digest not in (None, loaded.card.digest):
            return WeightsChangedError(
                f"adapter {request.adapter!r} has other weights than those that the request began "
                "under; send it again from its start"
            )
        return None

    def bind(self, request: Request) -> Request:
        """Tie a request that has no `refusal` to the weights that its adapter has now."""
        if request.adapter is None:
            return request
        loaded = self._by_name[request.adapter]
        return replace(request, adapter_digest=loaded.card.digest, adapter_number=loaded.number)

    def _load(self, adapter: Adapter, workers: Workers, *, replaces: bool) -> None:
        """A refusal changes nothing."""
        self._config.need_lora()
        card = self._with_id(adapter.card)
        name = card.name
        if name in self._config.names:
            raise RequestError(f"{name!r} is the model's own name; choose another", "lora_name")
        rivals = [x for x in self._by_name.values() if x.card.name == name or x.card.id == card.id]
        same = next(
            (x for x in rivals if (x.card.name, x.card.digest) == (name, card.digest)), None
        )
        if not replaces and (other := next((x for x in rivals if x is not same), None)):
            raise RequestError(
                f"adapter {other.card.name!r} is loaded with id {other.card.id}; "
                "choose another name and id, or set load_inplace to replace it",
                "lora_name",
            )
        number = same.number if same else next(self._numbers)
        if not same and (refusal := self._shelf.put(number, adapter.weights, workers)):
            raise RequestError(f"can't load adapter {name!r}: {refusal}", "lora_path")
        for rival in rivals:
            if rival is not same:
                self._unload(rival.card.name)
        self._by_name[name] = Loaded(card, number)
        if not same:
            self._shelf.supply([number], workers)  # Another may have to make room.

    def _unload(self, name: str) -> None:
        if name not in self._by_name:
            raise RequestError(_unknown(name), "lora_name")
        self.retired.append(self._by_name.pop(name).number)

    def _with_id(self, card: AdapterCard) -> AdapterCard:
        if card.id is not None:
            return card
        if loaded := self._by_name.get(card.name):
            return replace_fields(card, id=loaded.card.id)
        taken = {loaded.card.id for loaded in self._by_name.values()}
        return replace_fields(card, id=next(id for id in count(1) if id not in taken))


def _unknown(name: str) -> str:
    return f"no adapter named {name!r:.100} is loaded"

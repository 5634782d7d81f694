"""The routes that list the served models."""

import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from fastapi import APIRouter

from engine.api.errors import unknown_model
from engine.config import EngineConfig
from engine.protocol.adapters import AdapterCard


class ServedAdapter(NamedTuple):
    name: str
    parent: str
    identity: str  # It changes when the weights do.

    @classmethod
    def all_of(cls, cards: Sequence[AdapterCard], config: EngineConfig) -> list["ServedAdapter"]:
        parents = {module.name: module.base_model_name for module in config.first_adapters}
        return [
            cls(card.name, parents.get(card.name) or config.name, card.digest) for card in cards
        ]

    def checkpoint(self, base: str) -> str:
        """What a batch's lines are held to. With a commit at its end, that alone would count."""
        return f"{self.identity} on {base}".replace("@", " at ")


def model_card(name: str, max_model_len: int | None, parent: str | None = None) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "quire",
        "max_model_len": max_model_len,
        "parent": parent,
    }


def models_router(cards: Callable[[], Awaitable[list[dict[str, Any]]]]) -> APIRouter:
    router = APIRouter(prefix="/v1/models")

    @router.get("")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": await cards()}

    @router.get("/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        served = {card["id"]: card for card in await cards()}
        if name not in served:
            raise unknown_model(name, list(served))
        return served[name]

    return router

"""The routes that list the served models."""

import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter

from engine.api.errors import unknown_model


def model_card(name: str, max_model_len: int | None = None) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "quire",
        "max_model_len": max_model_len,
    }


def models_router(cards: Callable[[], list[dict[str, Any]]]) -> APIRouter:
    router = APIRouter(prefix="/v1/models")

    @router.get("")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": cards()}

    @router.get("/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        served = {card["id"]: card for card in cards()}
        if name not in served:
            raise unknown_model(name, list(served))
        return served[name]

    return router

"""The cluster's models by name, and the way of an OpenAI request to one of them."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ray.exceptions import RayError

from cluster.ray_support.serve_internals import follow_deployments
from cluster.routing.model import DEPLOYMENT, Model
from cluster.routing.mover import Move
from cluster.routing.picker import Glance
from engine.api.call import Call, Tally
from engine.api.errors import ApiError, as_api_error, unknown_model
from engine.errors import EngineError, RequestError
from engine.frontend.pacing import Pacer

ADAPTERS_S = 1  # Between two looks at their records. An unknown name causes one at once.
LOADING_TIMEOUT_S = 60
LOADING_POLL_S = 0.02


class Directory:
    """Make it on the event loop that will use it."""

    def __init__(self) -> None:
        self._known: dict[Any, Model] = {}
        self._deployed: list[Model] | None = None
        self._pacer = Pacer()
        self._pacing = asyncio.create_task(self._pacer.run())
        self._watching = asyncio.create_task(self._watch_adapters())
        self._client = follow_deployments(self._on_deployments)

    @property
    def models(self) -> dict[str, Model]:
        named = [model for model in self._deployed or () if model.name]
        return {model.name: model for model in sorted(named, key=lambda model: model.name)}

    @property
    def by_any_name(self) -> dict[str, Model]:
        models = self.models.values()
        return {name: model for model in models for name in (model.name, *model.aliases)}

    @property
    def by_adapter(self) -> dict[str, Model]:
        return {name: model for model in self.models.values() for name in model.adapters}

    def aliases(self) -> set[str]:
        return self.checkpoints().keys() - self.models.keys()

    def checkpoints(self) -> dict[str, str]:
        adapted = {
            name: model.adapters[name].checkpoint(model.checkpoint)
            for name, model in self.by_adapter.items()
        }
        return adapted | {name: model.checkpoint for name, model in self.by_any_name.items()}

    async def look_up_adapters(self) -> None:
        for model in self.models.values():
            await model.look_up_adapters()

    async def loaded(self) -> None:
        """Wait a moment for the first broadcasts."""
        with suppress(TimeoutError):
            async with asyncio.timeout(LOADING_TIMEOUT_S):
                while self._deployed is None or not all(
                    model.name and model.heard_from for model in self._deployed
                ):
                    await asyncio.sleep(LOADING_POLL_S)

    def find(self, name: str | None) -> Model:
        models = self.models
        if not models:
            raise ApiError(503, "no model is deployed")
        if not name and len(models) > 1:
            raise ApiError(400, f"name a model: one of {', '.join(models)}", param="model")
        if not name:
            return next(iter(models.values()))
        if (model := models.get(name) or self.by_any_name.get(name)) is None:
            raise unknown_model(name, list(self.by_any_name))
        return model

    async def check_unused(self, name: str, model: Model) -> None:
        """Whether an adapter of `model` may have this name, as far as the other models go."""
        await self.look_up_adapters()
        if (owner := (self.by_adapter | self.by_any_name).get(name, model)) is not model:
            raise RequestError(f"{name!r} is in use for {owner.name}; choose another", "lora_name")

    async def _find_with_adapters(self, name: str | None) -> Model:
        if not (name and self.models) or name in self.by_any_name:
            return self.find(name)
        if name not in self.by_adapter:
            await self.look_up_adapters()
        if (model := self.by_adapter.get(name)) is None:
            raise unknown_model(name, [*self.by_any_name, *self.by_adapter])
        return model

    async def _watch_adapters(self) -> None:
        while True:
            await asyncio.sleep(ADAPTERS_S)
            with suppress(RayError):  # The next look may find Ray's store back.
                await self.look_up_adapters()

    async def run(self, call: Call) -> bytes:
        """A `Run`, on whichever replicas it takes."""

        async def write(parts: list[tuple[bytes, Tally]]) -> None:
            assert call.write
            call.tally = parts[-1][1]
            await call.write(b"".join([events for events, _ in parts]))

        try:
            # With one model, its replica refuses what can't be read, and counts that.
            glance = (Glance.read if len(self.models) > 1 else Glance.at)(call.data)
            model = await self._find_with_adapters(glance.model)
            move = Move(model, replace(call, write=None), glance.text)
            try:
                body, call.tally = await move.run(write)
            finally:
                call.moves = move.count
            return body
        except (ApiError, EngineError, RequestError) as cause:
            error = cause if isinstance(cause, ApiError) else as_api_error(cause)
            call.tally.outcome = error.outcome
            raise error from None

    def _on_deployments(self, deployments: list[Any]) -> None:
        ours = [deployment for deployment in deployments if deployment.name == DEPLOYMENT]
        for deployment in ours:
            if deployment not in self._known:
                self._known[deployment] = Model(deployment, self._pacer)
        self._deployed = [self._known[deployment] for deployment in ours]

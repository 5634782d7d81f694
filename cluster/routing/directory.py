"""The cluster's models and their replicas, kept current by Ray Serve's broadcasts."""

import asyncio
from collections.abc import AsyncGenerator, Container, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any

from ray.exceptions import RayError, RayTaskError

from cluster.ray_support.serve_internals import (
    ReplicaLink,
    deployment_handle,
    follow_deployment,
    follow_deployments,
)
from cluster.routing.picker import Candidate, Glance, PrefixPicker, Report
from engine.api.errors import ApiError, unknown_model
from engine.errors import EngineError, RequestError

DEPLOYMENT = "QuireReplica"  # Any application whose ingress has this name is a model.
ASK_AGAIN_S = 10
START_TIMEOUT_S = 1800  # How long a request waits for a replica: a node, a download and a load.


class Member(Candidate):
    """A replica, seen from outside. Its death is an `EngineError`."""

    def __init__(self, replica_id: str) -> None:
        super().__init__(replica_id)
        self._link = ReplicaLink(replica_id)

    @property
    def name(self) -> str:
        return self.id.rpartition("#")[2]

    async def call(self, method: str, *arguments: Any) -> Any:
        with _plain_errors():
            return await self._link.call(method, *arguments)

    async def stream(self, method: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        with _plain_errors():
            async with aclosing(self._link.stream(method, *arguments)) as items:
                async for item in items:
                    yield item


class Model:
    """One model's replicas."""

    def __init__(self, deployment: Any) -> None:
        self._application = deployment.app_name
        self.name = self.checkpoint = ""  # Until its configuration has arrived.
        self.members: dict[str, Member] = {}
        self.max_model_len: int | None = None
        self.failed = self.may_sleep = self.heard_from = False
        self.held = self._max_held = 0
        self._picker = PrefixPicker()
        self._changed = asyncio.Event()
        self._client = follow_deployment(deployment, self._on_config, self._on_replicas)

    @property
    def ready(self) -> list[Member]:
        """Those that would answer, with the newest weights."""
        ready = [member for member in self.members.values() if member.report.ready]
        newest = max((member.report.weights_version for member in ready), default=0)
        return [member for member in ready if member.report.weights_version == newest]

    @property
    def healthy(self) -> bool:
        return bool(self.ready) or (self.may_sleep and not self.failed)

    @property
    def slots(self) -> int:
        return sum(member.report.slots for member in self.ready)

    def pick(self, text: bytes, among: Container[str] | None = None) -> Member | None:
        """A replica with room, if there is one now."""
        ready = [member for member in self.ready if among is None or member.id in among]
        roomy = [member for member in ready if member.report.room > member.unreported]
        return self._picker.pick(roomy, text) if roomy else None

    async def acquire(self, text: bytes = b"") -> Member:
        """Wait for a replica, waking the model if need be. A full one is left to refuse."""
        if not self.ready:
            await self._hold()
        return self.pick(text) or min(self.ready, key=lambda member: member.requests)

    async def _hold(self) -> None:
        if self.held >= self._max_held:
            raise ApiError(429, f"{self.name} is starting, and its queue is full; try again soon")
        self.held += 1
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                while not self.ready:
                    if self.failed:
                        raise ApiError(503, f"{self.name} can't start; see `serve status`")
                    await self._ask_for_replica()
        except TimeoutError:
            raise ApiError(503, f"no replica of {self.name} came up in time") from None
        finally:
            self.held -= 1

    async def _ask_for_replica(self) -> None:
        """Serve's autoscaler counts calls that wait at a handle. A leaving replica may take one."""
        demand = deployment_handle(DEPLOYMENT, self._application).ping.remote()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(ASK_AGAIN_S):
                    while not (self.ready or self.failed):
                        self._changed.clear()
                        await self._changed.wait()
        finally:
            demand.cancel()

    def _on_config(self, config: Any) -> None:
        self.name = config.user_config["name"]
        self._max_held = config.user_config["max_held"]
        self.checkpoint = config.user_config["checkpoint"]
        scaling = config.autoscaling_config
        self.may_sleep = scaling is not None and scaling.min_replicas == 0

    def _on_replicas(self, targets: Any) -> None:
        members = {}
        for replica in targets.running_replicas:
            member = self.members.get(replica.actor_name) or Member(replica.actor_name)
            if (report := Report(**replica.routing_stats)) != member.report:
                member.report = report
                member.sent.clear()
            self.max_model_len = report.max_model_len or self.max_model_len
            members[member.id] = member
        self.members = members
        self.failed = not targets.is_available
        self.heard_from = True
        self._changed.set()


class Directory:
    """Make it on the event loop that will use it."""

    def __init__(self) -> None:
        self._known: dict[Any, Model] = {}
        self._deployed: list[Model] | None = None
        self._client = follow_deployments(self._on_deployments)

    @property
    def models(self) -> dict[str, Model]:
        named = [model for model in self._deployed or () if model.name]
        return {model.name: model for model in sorted(named, key=lambda model: model.name)}

    def checkpoints(self) -> dict[str, str]:
        return {name: model.checkpoint for name, model in self.models.items()}

    async def loaded(self) -> None:
        """Wait a moment for the first broadcasts."""
        with suppress(TimeoutError):
            async with asyncio.timeout(60):
                while self._deployed is None or not all(
                    model.name and model.heard_from for model in self._deployed
                ):
                    await asyncio.sleep(0.02)

    def find(self, name: str | None) -> Model:
        models = self.models
        if not models:
            raise ApiError(503, "no model is deployed")
        if not name and len(models) > 1:
            raise ApiError(400, f"name a model: one of {', '.join(models)}", param="model")
        if name and name not in models:
            raise unknown_model(name, list(models))
        return models[name or next(iter(models))]

    async def acquire(self, body: bytes) -> Member:
        """A replica for an OpenAI request."""
        glance = Glance.at(body)
        return await self.find(glance.model).acquire(glance.text)

    async def answer(self, url: str, body: bytes, tenant: str = "") -> tuple[int, bytes]:
        """One line of a batch file."""
        try:
            return await (await self.acquire(body)).call("answer", url, body)
        except ApiError as error:
            return error.status, error.body

    def _on_deployments(self, deployments: list[Any]) -> None:
        ours = [deployment for deployment in deployments if deployment.name == DEPLOYMENT]
        for deployment in ours:
            if deployment not in self._known:
                self._known[deployment] = Model(deployment)
        self._deployed = [self._known[deployment] for deployment in ours]


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, RequestError | EngineError):
            raise error.cause from None
        raise EngineError(f"the replica failed: {error.cause!r}") from error
    except RayError as error:
        raise EngineError("the replica died") from error

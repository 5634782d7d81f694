"""One model's replicas, seen from outside, and kept current by Ray Serve's broadcasts."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from cluster.adapters import AdapterRecord, read_adapters
from cluster.errors import plain_errors
from cluster.link.client import Link
from cluster.ray_support.serve_internals import ReplicaLink, deployment_handle, follow_deployment
from cluster.routing.bans import Bans
from cluster.routing.picker import Candidate, PrefixPicker, Report
from engine.api.errors import ApiError
from engine.api.openai.models import ServedAdapter
from engine.errors import WeightsChangedError
from engine.frontend.pacing import Pacer
from engine.lora_modules import LoraModule

DEPLOYMENT = "QuireReplica"  # Any application whose ingress has this name is a model.
ASK_AGAIN_S = 10
START_TIMEOUT_S = 1800  # How long a request waits for a replica: a node, a download and a load.


class Member(Candidate):
    """A replica. Requests go over its `link`, and all else is a `call` through Ray."""

    def __init__(self, replica_id: str, pacer: Pacer, on_up: Callable[[], None]) -> None:
        super().__init__(replica_id)
        self._actor = ReplicaLink(replica_id)
        self.link = Link(partial(self.call, "endpoint"), pacer, on_up)

    @property
    def name(self) -> str:
        return self.id.rpartition("#")[2]

    async def call(self, method: str, *arguments: Any) -> Any:
        """The replica's death is an `EngineError`."""
        with plain_errors("the replica"):
            return await self._actor.call(method, *arguments)


class Model:
    def __init__(self, deployment: Any, pacer: Pacer) -> None:
        self.bans = Bans()
        self._pacer = pacer
        self._application = deployment.app_name
        self.name = self.checkpoint = ""  # Until its configuration has arrived.
        self.aliases: list[str] = []
        self.adapters: dict[str, ServedAdapter] = {}  # By name, as of `look_up_adapters`.
        self._adapters_origin: str | None = None
        self._modules: dict[str, LoraModule] = {}
        self._record: AdapterRecord | None = None
        self.members: dict[str, Member] = {}
        self.max_model_len: int | None = None
        self.failed = False
        self.scales_to_zero = False
        self.heard_from = False
        self.held = 0
        self._max_held = 0
        self._picker = PrefixPicker()
        self._changed = asyncio.Event()
        self._client = follow_deployment(deployment, self._on_config, self._on_replicas)

    @property
    def ready(self) -> list[Member]:
        """Those that would answer, with the newest weights: whole ones, if any has them."""
        ready = [
            member for member in self.members.values() if member.report.ready and member.link.is_up
        ]
        best = max((member.report.weights for member in ready), default=None)
        return [member for member in ready if member.report.weights == best]

    @property
    def healthy(self) -> bool:
        return bool(self.ready) or (self.scales_to_zero and not self.failed)

    @property
    def slots(self) -> int:
        return sum(member.report.slots for member in self.ready)

    async def acquire(
        self, text: bytes = b"", lineage: str | None = None, *, is_accepted: bool = False
    ) -> Member:
        """Wait for a replica, waking the model if need be. A full one is left to refuse.

        A request that another replica has begun `is_accepted`, and needs weights of its `lineage`.
        """
        if not self.ready:
            if self.held >= self._max_held and not is_accepted:
                raise ApiError(
                    429, f"{self.name} is starting, and its queue is full; try again soon"
                )
            await self._hold()
        fit = [member for member in self.ready if lineage in (None, member.report.lineage)]
        if not fit:
            raise WeightsChangedError("its replica was lost, and the others have other weights")
        roomy = [member for member in fit if member.report.room > member.unreported]
        return self._picker.pick(roomy, text) if roomy else min(fit, key=lambda m: m.requests)

    async def look_up_adapters(self) -> None:
        if (origin := self._adapters_origin) is None:
            return
        record = await asyncio.to_thread(read_adapters, origin)
        is_newer = record and record.number > (self._record.number if self._record else 0)
        if is_newer and origin == self._adapters_origin:
            self._list_adapters(record)

    def _list_adapters(self, record: AdapterRecord | None) -> None:
        """Those of `lora_modules` are known by their paths, also before a replica has read them."""
        self._record = record
        self.adapters = {}
        for name in record.entries if record else self._modules:
            module = self._modules.get(name)
            parent = (module and module.base_model_name) or self.name
            if record and (entry := record.entries[name]).key:
                self.adapters[name] = ServedAdapter(name, parent, entry.card.digest)
            elif module:
                self.adapters[name] = ServedAdapter(name, parent, module.path)

    async def _hold(self) -> None:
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
        self.aliases = config.user_config.get("aliases", [])
        self._max_held = config.user_config["max_held"]
        self.checkpoint = config.user_config["checkpoint"]
        if (origin := config.user_config.get("adapters_origin")) != self._adapters_origin:
            modules = map(LoraModule.read, config.user_config.get("lora_modules", ()))
            self._modules = {module.name: module for module in modules}
            self._adapters_origin = origin
            self._list_adapters(record=None)
        scaling = config.autoscaling_config
        self.scales_to_zero = scaling is not None and scaling.min_replicas == 0

    def _on_replicas(self, targets: Any) -> None:
        members = {}
        for replica in targets.running_replicas:
            member = self.members.pop(replica.actor_name, None)
            member = member or Member(replica.actor_name, self._pacer, self._changed.set)
            if (report := Report(**replica.routing_stats)) != member.report:
                member.report = report
                member.sent.clear()
            self.max_model_len = report.max_model_len or self.max_model_len
            members[member.id] = member
        for gone in self.members.values():
            gone.link.retire()
        self.members = members
        self.failed = not targets.is_available
        self.heard_from = True
        self._changed.set()

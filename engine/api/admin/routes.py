"""vLLM's routes for reinforcement learning. Each is one `Command`, and each body is plain JSON."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request

from engine.api.admin.folders import adapter_under, checkpoint_under
from engine.api.errors import as_api_error
from engine.api.http.gate import credentials, read_body
from engine.api.openai.parsing import check_shape
from engine.api.openai.replies import ChatReply, CompletionReply
from engine.api.tenants import Admin
from engine.api.unreadable import cause_of, not_json
from engine.errors import EngineError, RequestError
from engine.frontend.controls import rpc_command
from engine.models.checkpoint.peft import read_adapter
from engine.protocol.commands import (
    AbandonUpdate,
    AbortRequests,
    Bucket,
    Command,
    FinishUpdate,
    Inspect,
    JoinGroup,
    LeaveGroup,
    LoadAdapter,
    Pause,
    ResetPrefixCache,
    Resume,
    Sleep,
    Standing,
    StartUpdate,
    UnloadAdapter,
    UpdateWeights,
    WakeUp,
)
from engine.protocol.transfers import Rendezvous

Json = dict[str, Any]
Control = Callable[[str | None, Command], Awaitable[Any]]  # With the model's name, if one is given.


@dataclass(frozen=True)
class Ask:
    """One request. A route takes the fields that it knows, from its query or its body."""

    fields: Json
    control: Control
    weights_root: Path | None

    def take(self, name: str, kind: Any, *, default: Any = None) -> Any:
        try:
            return msgspec.convert(self.fields.pop(name, default), kind, strict=False)
        except msgspec.ValidationError as error:
            raise RequestError(f"{name}: {error!s:.200}", name) from None

    def take_trainer(self) -> str | None:
        return self.take("trainer_id", str | None)

    async def send(self, command: Command) -> Any:
        model = self.take("model", str | None)
        for name in self.fields:
            raise RequestError(f"this route has no field {name!r:.100}", name[:100])
        try:
            return await self.control(model, command)
        except EngineError as error:
            raise as_api_error(error) from None


async def pause(ask: Ask) -> Json:
    mode = ask.take("mode", str, default="abort")
    await ask.send(Pause(mode, ask.take("clear_cache", bool, default=True)))
    return {"status": "paused"}


async def resume(ask: Ask) -> Json:
    await ask.send(Resume())
    return {"status": "resumed"}


async def sleep(ask: Ask) -> Json:
    level = ask.take("level", int, default=1)
    await ask.send(Sleep(level, ask.take("mode", str, default="abort")))
    return {"status": "sleeping", "level": level}


async def wake_up(ask: Ask) -> Json:
    """A query repeats `tags` for each."""
    standing: Standing = await ask.send(WakeUp.of(ask.take("tags", list[str] | str | None)))
    return {"status": "sleeping" if standing.asleep else "awake"}


async def is_sleeping(ask: Ask) -> Json:
    return {"is_sleeping": bool((await ask.send(Inspect())).asleep)}


async def collective_rpc(ask: Ask) -> Json:
    """Only for the method `reload_weights`."""
    await ask.send(rpc_command(ask.take("method", str)))
    return {"results": []}


async def abort_requests(ask: Ask) -> Json:
    """With no ids, all. An id is a request's X-Request-Id, or that of its reply."""
    ids = ask.take("request_ids", list[str] | None) or ()
    prefixes = "", ChatReply.ID_PREFIX, CompletionReply.ID_PREFIX
    labels = frozenset(id.removeprefix(prefix) for id in ids for prefix in prefixes)
    return {"status": "aborted", "aborted": await ask.send(AbortRequests(labels or None))}


async def reset_prefix_cache(ask: Ask) -> Json:
    await ask.send(ResetPrefixCache(ask.take("reset_running_requests", bool, default=False)))
    return {"success": True}


async def init_weight_transfer_engine(ask: Ask) -> Json:
    place = Rendezvous.read({"init_info": ask.take("init_info", dict)})
    await ask.send(JoinGroup(place, trainer_id=ask.take_trainer()))
    return {"message": "the group is joined"}


async def shutdown_weight_transfer_engine(ask: Ask) -> Json:
    await ask.send(LeaveGroup())
    return {"message": "the group is left"}


async def start_weight_update(ask: Ask) -> Json:
    if not ask.take("is_checkpoint_format", bool, default=True):
        raise RequestError("weights come as a checkpoint has them", "is_checkpoint_format")
    await ask.send(StartUpdate(trainer_id=ask.take_trainer()))
    return {"message": "the update is open"}


async def update_weights(ask: Ask) -> Json:
    """`update_info` is a bucket of the open update, and `weight_dir` a whole update."""
    command: Command
    trainer_id = ask.take_trainer()
    if (given := ask.take("weight_dir", str | None)) is not None:
        command = UpdateWeights(await asyncio.to_thread(checkpoint_under, ask.weights_root, given))
    else:
        command = Bucket.read(
            {name: ask.fields.pop(name) for name in ask.fields.keys() - {"model"}}, trainer_id
        )
    return {"message": "the weights are copied", "weights_version": await ask.send(command)}


async def finish_weight_update(ask: Ask) -> Json:
    label = ask.take("weight_version", str | None)
    version = await ask.send(FinishUpdate(label, trainer_id=ask.take_trainer()))
    return {"message": "the update is committed", "weights_version": version}


async def abort_weight_update(ask: Ask) -> Json:
    await ask.send(AbandonUpdate(trainer_id=ask.take_trainer()))
    return {"message": "no update is open"}


async def load_lora_adapter(ask: Ask) -> Json:
    """`lora_path` is a folder under `weights_root`. Requests then give the name as their model."""
    name = ask.take("lora_name", str)
    replaces = ask.take("load_inplace", bool, default=False)
    folder = await asyncio.to_thread(adapter_under, ask.weights_root, ask.take("lora_path", str))
    await ask.send(LoadAdapter(await asyncio.to_thread(read_adapter, name, folder), replaces))
    return {"message": "the adapter is loaded"}


async def unload_lora_adapter(ask: Ask) -> Json:
    await ask.send(UnloadAdapter(ask.take("lora_name", str)))
    return {"message": "the adapter is unloaded"}


async def is_paused(ask: Ask) -> Json:
    return {"is_paused": (await ask.send(Inspect())).is_paused}


async def weight_info(ask: Ask) -> Json:
    return {"weight_version": (await ask.send(Inspect())).label}


async def get_world_size(ask: Ask) -> Json:
    of_all = ask.take("include_dp", bool, default=True)
    standing: Standing = await ask.send(Inspect())
    return {"world_size": standing.ranks // (1 if of_all else standing.replicas)}


async def server_info(ask: Ask) -> Json:
    """The parts of vLLM's configuration that trainers read."""
    ask.take("config_format", Literal["json"], default="json")
    standing: Standing = await ask.send(Inspect())
    config = {
        "model_config": {
            "model": standing.model,
            "dtype": f"torch.{standing.dtype}",
            "max_model_len": standing.max_model_len,
            "logprobs_mode": standing.logprobs_mode,
        },
        "parallel_config": {
            "tensor_parallel_size": standing.ranks // standing.replicas,
            "data_parallel_size": standing.replicas,
        },
        "lora_config": standing.lora_config,
        "weight_transfer_config": None,  # vLLM's own senders can't reach this server.
    }
    return {"vllm_config": config}


QUESTIONS = (is_paused, is_sleeping, weight_info, get_world_size, server_info)  # By GET.
ORDERS = (
    *(pause, resume, abort_requests, reset_prefix_cache, sleep, wake_up, collective_rpc),
    *(init_weight_transfer_engine, shutdown_weight_transfer_engine),
    *(start_weight_update, update_weights, finish_weight_update, abort_weight_update),
)
ROUTES = {
    **{f"/{route.__name__}": route for route in (*QUESTIONS, *ORDERS)},
    "/v1/load_lora_adapter": load_lora_adapter,
    "/v1/unload_lora_adapter": unload_lora_adapter,
}
ADMIN_PATHS = frozenset(ROUTES)


def admin_router(admin: Admin, control: Control) -> APIRouter:
    router = APIRouter()

    def add(path: str, route: Callable[[Ask], Awaitable[Json]]) -> None:
        async def answer(request: Request) -> Json:
            admin.admit(credentials(request.scope))
            fields = {**_query(request), **_fields(await read_body(request))}
            return await route(Ask(fields, control, admin.weights_root))

        method = "GET" if route in QUESTIONS else "POST"
        name = route.__name__
        router.add_api_route(path, answer, methods=[method], name=name, description=route.__doc__)

    for path, route in ROUTES.items():
        add(path, route)
    return router


def _query(request: Request) -> Json:
    """A name that is repeated has a list."""
    lists = {name: request.query_params.getlist(name) for name in request.query_params}
    return {name: values if len(values) > 1 else values[0] for name, values in lists.items()}


def _fields(body: bytes) -> Json:
    check_shape(body)
    try:
        return msgspec.json.decode(body or b"{}", type=dict)
    except ValueError as error:
        raise not_json(cause_of(error, body)) from None

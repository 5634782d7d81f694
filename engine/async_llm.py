"""The engine in a child process, for a caller with an event loop."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

from engine.config import EngineConfig
from engine.errors import EngineError, RequestError, StartupError
from engine.frontend.adapters import AdapterControls, checked, is_loaded
from engine.frontend.async_engine import AsyncEngine
from engine.frontend.collect import Collector
from engine.frontend.controls import Controls
from engine.frontend.new_weights import read_new_weights
from engine.frontend.vllm_names import config_of
from engine.lora import LoRARequest
from engine.outputs import RequestOutput
from engine.params import SamplingParams
from engine.protocol.commands import AbortRequests, Command, Pause, PauseMode, UpdateWeights
from engine.protocol.messages import Delta, Request, Stats

T = TypeVar("T")


class AsyncLLM:
    """Takes `LLM`'s settings. It starts at its first use, and belongs to that event loop."""

    def __init__(self, model: str, **settings: Any) -> None:
        self.config = config_of(model, settings)
        if self.config.tensor_parallel_size > 1:
            raise StartupError("AsyncLLM runs one rank; for more, use cluster.connect")
        self._starting: asyncio.Task[AsyncEngine] | None = None
        self._is_closed = False
        self._ids: set[str] = set()  # Of the requests that run.
        self._unread: dict[str, bool] = {}  # Those not yet submitted, and whether they may be.
        self._adapter_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @classmethod
    def from_engine_args(cls, engine_args: EngineConfig) -> Self:
        return cls(**asdict(engine_args))

    @property
    def blocking(self) -> Controls:
        """The same controls as plain calls, for a trainer on another thread."""
        if self._starting is None:
            raise EngineError("this AsyncLLM has not started; enter it with `async with`")
        return _Blocking(self, self._starting.get_loop())

    async def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the whole output so far, as it grows. Closing it early drops the request."""
        label = uuid.uuid4().hex if request_id is None else request_id
        if not isinstance(label, str) or label in self._ids:
            raise RequestError("request_id must be text that no running request has", "request_id")
        self._ids.add(label)
        self._unread[label] = True
        try:
            engine = await self._engine()
            read = engine.intake.requests
            options = {"stream": True, "priority": priority}
            ((text, request),) = await asyncio.to_thread(read, [prompt], sampling_params, **options)
            if lora_request is not None:  # Nothing is awaited between this and the submission.
                await self.add_lora(lora_request)
                request = replace(request, adapter=lora_request.name)
            collector = Collector(request, text, engine.intake.tokenizer)
            collector.output.request_id = label
            async with aclosing(self._deltas(engine, request, label)) as bunches:
                async for deltas in bunches:
                    for delta in deltas:
                        collector.add(delta)
                    yield collector.snapshot()
        finally:
            self._ids.remove(label)
            self._unread.pop(label, None)

    async def abort(self, request_id: str | Iterable[str]) -> int:
        """End requests with what they have so far. Returns how many were found."""
        return await self._control(AbortRequests.of(request_id))

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """Running requests are aborted, waited for, or kept. New ones wait."""
        await self._control(Pause(mode, clear_cache))

    async def resume_generation(self) -> None:
        await self._call(Controls.resume_generation)

    async def is_paused(self) -> bool:
        return await self._call(Controls.is_paused)

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        await self._call(Controls.sleep, level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        await self._call(Controls.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return await self._call(Controls.is_sleeping)

    async def reload_weights(self) -> None:
        await self._call(Controls.reload_weights)

    async def collective_rpc(self, method: str) -> None:
        await self._call(Controls.collective_rpc, method)

    async def update_weights(self, weights: Any, *, trainer_id: str | None = None) -> int:
        return await self._call(Controls.update_weights, weights, trainer_id=trainer_id)

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        await self._call(Controls.reset_prefix_cache, reset_running_requests)

    async def get_world_size(self) -> int:
        return await self._call(Controls.get_world_size)

    async def get_weight_version(self) -> str:
        return await self._call(Controls.get_weight_version)

    async def init_weight_transfer_engine(
        self, request: Any, *, trainer_id: str | None = None
    ) -> None:
        await self._call(Controls.init_weight_transfer_engine, request, trainer_id=trainer_id)

    async def shutdown_weight_transfer_engine(self) -> None:
        await self._call(Controls.shutdown_weight_transfer_engine)

    async def start_weight_update(self, *, trainer_id: str | None = None) -> None:
        await self._call(Controls.start_weight_update, trainer_id=trainer_id)

    async def finish_weight_update(
        self, weight_version: str | None = None, *, trainer_id: str | None = None
    ) -> int:
        return await self._call(
            Controls.finish_weight_update, weight_version, trainer_id=trainer_id
        )

    async def abort_weight_update(self, *, trainer_id: str | None = None) -> None:
        await self._call(Controls.abort_weight_update, trainer_id=trainer_id)

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Requests that come together read their adapter once."""
        engine = await self._engine()
        async with self._adapter_locks.setdefault(checked(lora_request).name, asyncio.Lock()):
            if is_loaded(lora_request, engine.adapters.values()):
                return False
            return await self._call(AdapterControls.add_lora, lora_request)

    async def remove_lora(self, lora_id: int) -> bool:
        return await self._call(AdapterControls.remove_lora, lora_id)

    async def list_loras(self) -> set[int]:
        return await self._call(AdapterControls.list_loras)

    async def get_tokenizer(self) -> Any:
        return (await self._engine()).intake.need_tokenizer("get_tokenizer").users_copy

    async def get_stats(self) -> Stats:
        return (await self._engine()).stats

    async def close(self) -> None:
        """End the child. Requests that still run raise `EngineError`."""
        self._is_closed = True
        if self._starting is not None:
            self._starting.cancel()
            (engine,) = await asyncio.gather(self._starting, return_exceptions=True)
            if isinstance(engine, AsyncEngine):
                await engine.close()

    async def __aenter__(self) -> Self:
        await self._engine()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _engine(self) -> AsyncEngine:
        if self._is_closed:
            raise EngineError("this AsyncLLM is closed")
        self._starting = self._starting or asyncio.create_task(AsyncEngine.start(self.config))
        if self._starting.get_loop() is not asyncio.get_running_loop():
            raise EngineError("this AsyncLLM belongs to the event loop that first used it")
        return await asyncio.shield(self._starting)

    async def _deltas(
        self, engine: AsyncEngine, request: Request, label: str
    ) -> AsyncGenerator[list[Delta], None]:
        if not self._unread.pop(label):
            yield Delta.unstarted(request, engine.stats.weights_version)
            return
        async with aclosing(engine.generate([replace(request, label=label)])) as bunches:
            async for deltas in bunches:
                yield deltas

    async def _call(self, control: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """On a thread, since it may read tensors or ask the Hub."""
        await self._engine()
        return await asyncio.to_thread(control, self.blocking, *arguments, **options)

    async def _control(self, command: Command) -> Any:
        engine = await self._engine()
        if not isinstance(command, AbortRequests):
            return await engine.control(command)
        early = [label for label in self._unread if command.covers(label) and self._unread[label]]
        self._unread.update(dict.fromkeys(early, False))
        return len(early) + await engine.control(command)


class _Blocking(AdapterControls, Controls):
    def __init__(self, llm: AsyncLLM, loop: asyncio.AbstractEventLoop) -> None:
        self._llm = llm
        self._loop = loop

    def _control(self, command: Command) -> Any:
        if asyncio._get_running_loop() is self._loop:
            raise EngineError("a blocking call would stop the event loop; use asyncio.to_thread")
        return asyncio.run_coroutine_threadsafe(self._llm._control(command), self._loop).result()

    def _update(self, weights: Any) -> int:
        return self._control(UpdateWeights(read_new_weights(weights, copy_to="cpu"), keep=False))

"""The Python client of a running cluster. It needs neither a GPU nor torch."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Generator, Iterator, Mapping
from contextlib import aclosing, closing, contextmanager
from dataclasses import replace
from typing import Any, Self

import ray
from ray.exceptions import RayError, RayTaskError
from tqdm.auto import tqdm

from cluster.client.relay import RELAY_NAMESPACE, Relay
from cluster.link.jobs import Prompt
from cluster.ray_support.embedded import attach
from cluster.weights import pack
from engine.errors import EngineError, RequestError, StartupError
from engine.frontend.adapters import AdapterControls, LoRARequests
from engine.frontend.controls import Controls
from engine.frontend.new_weights import read_new_weights
from engine.frontend.prompts import list_conversations, list_prompts, per_prompt
from engine.outputs import RequestOutput
from engine.params import Params, SamplingParams
from engine.protocol.commands import Command, UpdateWeights
from engine.transfer.buckets import is_lazy

GONE = "this client is closed, or has lost its cluster"
TEMPLATE_OPTIONS = {
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "chat_template_kwargs",
}


def connect(address: str = "auto", *, model: str | None = None) -> "Client":
    """Reach the Ray at "auto", HOST:PORT or ray://HOST:PORT; one that is attached already is used.

    `model` is needed where several are served.
    """
    if not ray.is_initialized():
        attach(address, log_to_driver=False)
    actors = ray.util.list_named_actors(all_namespaces=True)
    if not any(actor["namespace"] == "serve" for actor in actors):
        raise StartupError(f"the Ray at {address!r} serves nothing; run `quire serve`")
    return Client(model)


class Client(Controls, AdapterControls):
    """Made by `connect`. Parameters, results and errors are those of `LLM`."""

    def __init__(self, model: str | None) -> None:
        self._model = model
        self._relay = Relay.options(  # type: ignore[attr-defined]
            name=uuid.uuid4().hex,  # So that a drain finds it.
            namespace=RELAY_NAMESPACE,
            max_concurrency=1_000_000,
        ).remote()

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or several, spread over the replicas."""
        each = self._with_adapters(_prompts(prompts, sampling_params), lora_request)
        return self._complete(each, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation or several. `options` are the template's, as in `LLM.chat`."""
        each = self._with_adapters(_prompts(messages, sampling_params, options), lora_request)
        return self._complete(each, use_tqdm)

    def stream(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequests = None,
        **options: Any,
    ) -> Generator[RequestOutput, None, None]:
        """Outputs that hold what is new, for a prompt or a conversation. Closing it aborts."""
        (one,) = self._with_adapters([_one_prompt(prompt, sampling_params, options)], lora_request)
        return self._results("stream", self._model, one)

    async def agenerate(
        self, prompts: Any, sampling_params: Params = None, *, lora_request: LoRARequests = None
    ) -> list[RequestOutput]:
        return await self._acomplete(_prompts(prompts, sampling_params), lora_request)

    async def achat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        lora_request: LoRARequests = None,
        **options: Any,
    ) -> list[RequestOutput]:
        return await self._acomplete(_prompts(messages, sampling_params, options), lora_request)

    def astream(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequests = None,
        **options: Any,
    ) -> AsyncGenerator[RequestOutput, None]:
        return self._astream(_one_prompt(prompt, sampling_params, options), lora_request)

    def status(self) -> dict[str, dict[str, dict[str, Any]]]:
        """The load of each replica of each model."""
        return self._result("status")

    async def answer(self, url: str, body: bytes) -> tuple[int, bytes]:
        """One request in OpenAI's format, at the priority of batches: its status and body."""
        (result,) = [result async for result in self._aresults("answer", url, body)]
        return result

    def close(self) -> None:
        """Abort this client's requests. The cluster keeps serving."""
        if ray.is_initialized():
            ray.kill(self._relay)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _control(self, command: Command) -> Any:
        (answer,) = self._result("control", self._model, command)
        return answer

    def _update(self, weights: Any) -> int:
        copy_to = "cpu" if is_lazy(weights) else None
        if isinstance(weights := read_new_weights(weights, copy_to=copy_to), dict):
            weights = pack(weights)
        elif os.path.isdir(weights):
            weights = os.path.abspath(weights)
        return self._control(UpdateWeights(weights))

    def _complete(self, prompts: list[Prompt], show: bool) -> list[RequestOutput]:
        with closing(self._results("generate", self._model, prompts)) as results:
            bar = tqdm(results, "Generating", len(prompts), unit="prompt", disable=not show)
            outputs = dict(iter(bar))
        return [outputs[index] for index in range(len(prompts))]

    def _with_adapters(self, prompts: list[Prompt], given: LoRARequests) -> list[Prompt]:
        """An adapter that the cluster lacks is read here, and sent to all replicas."""
        names = self._adapter_names(given, len(prompts))
        return [replace(each, adapter=name) for each, name in zip(prompts, names, strict=True)]

    async def _astream(
        self, prompt: Prompt, given: LoRARequests
    ) -> AsyncGenerator[RequestOutput, None]:
        if given is not None:
            (prompt,) = await asyncio.to_thread(self._with_adapters, [prompt], given)
        async with aclosing(self._aresults("stream", self._model, prompt)) as results:
            async for result in results:
                yield result

    async def _acomplete(self, prompts: list[Prompt], given: LoRARequests) -> list[RequestOutput]:
        if given is not None:
            prompts = await asyncio.to_thread(self._with_adapters, prompts, given)
        async with aclosing(self._aresults("generate", self._model, prompts)) as results:
            outputs = {index: output async for index, output in results}
        return [outputs[index] for index in range(len(prompts))]

    def _result(self, method: str, *arguments: Any) -> Any:
        (result,) = self._results(method, *arguments)
        return result

    def _results(self, method: str, *arguments: Any) -> Generator[Any, None, None]:
        with self._job(method, arguments) as job:
            while True:
                for result in ray.get(self._relay.take.remote(job)):
                    if result is None:
                        return
                    yield _raised(result)

    async def _aresults(self, method: str, *arguments: Any) -> AsyncGenerator[Any, None]:
        with self._job(method, arguments) as job:
            while True:
                for result in await self._relay.take.remote(job):
                    if result is None:
                        return
                    yield _raised(result)

    @contextmanager
    def _job(self, method: str, arguments: tuple) -> Iterator[ray.ObjectRef]:
        """The job's id is passed on as a reference, so no call can overtake `start`."""
        if not ray.is_initialized():
            raise EngineError(GONE)
        job = self._relay.start.remote(method, *arguments)
        try:
            yield job
        except RayTaskError as error:
            raise RequestError(f"the cluster can't read this request: {error.cause}") from error
        except (RayError, ConnectionError) as error:
            raise EngineError(GONE) from error
        finally:
            if ray.is_initialized():
                self._relay.end.remote(job)


def _raised(result: Any) -> Any:
    if isinstance(result, Exception):
        raise result
    return result


def _prompts(given: Any, params: Params, options: dict[str, Any] | None = None) -> list[Prompt]:
    """Prompts, or with `options` conversations, each with its own parameters."""
    if unknown := set(options or ()) - TEMPLATE_OPTIONS:
        raise TypeError(f"unexpected keyword argument {unknown.pop()!r}")
    contents = list_prompts(given) if options is None else list_conversations(given)
    each = per_prompt(params, len(contents))
    if any(settings and settings.logits_processors for settings in each):
        raise RequestError(
            "logits_processors run only in an in-process LLM with tensor_parallel_size=1",
            "logits_processors",
        )
    plain = [content.tolist() if hasattr(content, "tolist") else content for content in contents]
    return [Prompt(*pair, options) for pair in zip(plain, each, strict=True)]


def _one_prompt(given: Any, params: SamplingParams | None, options: dict[str, Any]) -> Prompt:
    is_chat = isinstance(given, list) and given and isinstance(given[0], Mapping)
    if options and not is_chat:
        raise RequestError(f"{', '.join(options)} can only go with a conversation", "prompt")
    prompts = _prompts(given, params, options if is_chat else None)
    if len(prompts) != 1:
        raise RequestError("a stream takes one prompt or one conversation", "prompt")
    return prompts[0]

"""The engine in the caller's own process."""

import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

from msgspec.structs import replace as replace_fields
from tqdm.auto import tqdm

from engine.driver.loop import Driver
from engine.errors import EngineError, RequestError
from engine.frontend.adapters import AdapterControls, LoRARequests
from engine.frontend.chat_reader import ChatReader
from engine.frontend.chats import chat_requests
from engine.frontend.collect import Collector
from engine.frontend.controls import WeightControls
from engine.frontend.embedder import Cut, Embedder, pair_up
from engine.frontend.first_adapters import first_loads, stopping_the_start
from engine.frontend.intake import Intake
from engine.frontend.launch import find_guard, find_launcher
from engine.frontend.model_info import ModelInfo
from engine.frontend.new_weights import is_checkpoint, read_new_weights
from engine.frontend.prompts import list_prompts
from engine.frontend.vllm_names import config_of
from engine.outputs import (
    EmbeddingOutput,
    Pooled,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from engine.params import Params
from engine.protocol.commands import AbandonUpdate, Bucket, Command, UpdateWeights
from engine.protocol.messages import Delta, Request, Stats
from engine.transfer.buckets import in_buckets, is_lazy, named_tensors


class LLM(AdapterControls, WeightControls):
    """`LLM(model, **settings)`, where the settings are the fields of `EngineConfig`."""

    def __init__(self, model: str, **settings: Any) -> None:
        config = config_of(model, settings)
        info = ModelInfo.load(config)
        loads = first_loads(config)
        self._in_process = config.tensor_parallel_size == 1
        self._lock = threading.RLock()
        self._guard = find_guard(info.setup)
        with self._guard():
            self._driver: Driver | None = Driver(info.driver_setup, find_launcher(config))
        limits = self._driver.limits
        self.config = replace(config, max_num_seqs=limits.max_num_seqs)
        self._intake = Intake(info, limits.longest_sequence, in_process=self._in_process)
        with ExitStack() as failure, stopping_the_start():
            failure.callback(self.close)
            for load in loads:
                self._control(load)
            failure.pop_all()

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[RequestOutput]:
        """Complete one prompt or several: strings, token ids or `{"prompt_token_ids": ids}`."""
        tokenizer = self._intake.tokenizer
        requests = self._intake.requests(prompts, sampling_params)
        collected = [(r, Collector(r, text, tokenizer)) for text, r in requests]
        return self._run(collected, lora_request, use_tqdm)

    def chat(
        self,
        messages: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, a list of messages, or a list of conversations."""
        tokenizer = self._intake.need_tokenizer("messages")
        requests = chat_requests(
            self._intake,
            messages,
            sampling_params,
            chat_template=chat_template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            chat_template_kwargs=chat_template_kwargs,
        )
        collected = [
            (r, Collector(r, text, tokenizer, ChatReader(plan, r, tokenizer)))
            for text, r, plan in requests
        ]
        return self._run(collected, lora_request, use_tqdm)

    def embed(
        self,
        prompts: Any,
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Embed one prompt or several, as the model's sentence-transformers files say."""
        embedder = Embedder(self._intake, Cut(truncate_prompt_tokens), call=uuid.uuid4().hex)
        embedder.check_embeds(dimensions)
        requests = [embedder.text_request(text, prompt_name) for text in list_prompts(prompts)]
        with self._lock:
            pooled = self._pool(self._adapted(requests, lora_request), use_tqdm)
        return [
            _pooled(EmbeddingOutput(embedder.vector(*done, dimensions).tolist()), *done)
            for done in pooled
        ]

    def score(
        self,
        queries: str | list[str],
        documents: str | list[str],
        *,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequests = None,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """How well each document answers one query, or its own."""
        embedder = Embedder(self._intake, Cut(truncate_prompt_tokens), call=uuid.uuid4().hex)
        pairs = pair_up(queries, documents)
        outputs = {}
        with self._lock:
            names = self._adapter_names(lora_request, len(pairs))
            for name in dict.fromkeys(names):  # Pairs of one adapter may share their query.
                places = [place for place, each in enumerate(names) if each == name]
                some = [pairs[place] for place in places]
                requests = embedder.pair_requests(some, instruction)
                done = self._pool([replace(each, adapter=name) for each in requests], use_tqdm)
                scores = embedder.scores(some, [embedder.vector(*each) for each in done])
                for place, score, each in zip(places, scores, done[-len(some) :], strict=True):
                    outputs[place] = _pooled(ScoringOutput(score), *each)
        return [outputs[place] for place in range(len(pairs))]

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers gives it. Changing it changes nothing here."""
        return self._intake.need_tokenizer("get_tokenizer").users_copy

    def get_stats(self) -> Stats:
        with self._driving() as driver:
            return driver.stats()

    def close(self) -> None:
        """Free the model's memory and stop its workers."""
        driver, self._driver = self._driver, None
        if driver is not None:
            driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _control(self, command: Command) -> Any:
        with self._driving() as driver:  # It is idle between calls.
            return driver.control(command)

    def _update(self, weights: Any) -> int:
        if not self._in_process:
            # A replacement rank must get these values, whatever a trainer does to its tensors.
            return self._control(UpdateWeights(read_new_weights(weights, copy_to="cpu")))
        if is_checkpoint(weights) or not is_lazy(weights):
            return self._control(UpdateWeights(read_new_weights(weights), keep=False))
        with self._lock:
            self.start_weight_update()
            try:
                for bucket in in_buckets(named_tensors(weights)):
                    self._control(Bucket(bucket))
            except BaseException as error:
                with suppress(EngineError):  # It may have closed.
                    self._control(AbandonUpdate(f"its tensors ended in {error!r:.200}"))
                raise
            return self.finish_weight_update()

    def _run(
        self, requests: list[tuple[Request, Collector]], adapters: LoRARequests, show: bool
    ) -> list[RequestOutput]:
        collectors = {request.id: collector for request, collector in requests}

        def take(delta: Delta) -> bool:
            collectors[delta.request_id].add(delta)
            return collectors[delta.request_id].output.finished

        with self._lock:  # No other thread may replace an adapter in between.
            adapted = self._adapted([request for request, _ in requests], adapters)
            self._drive(adapted, take, "Generating", show)
        return [collector.output for collector in collectors.values()]

    def _pool(self, requests: list[Request], show: bool) -> list[tuple[Request, Delta]]:
        deltas = {}

        def take(delta: Delta) -> bool:
            deltas[delta.request_id] = delta
            return True

        self._drive(requests, take, "Reading", show)
        return [(request, deltas[request.id]) for request in requests]

    def _drive(
        self, requests: list[Request], take: Callable[[Delta], bool], title: str, show: bool
    ) -> None:
        """`take` gets each delta, and says whether its request is finished."""
        ids = [request.id for request in requests]
        failure = None
        with (
            tqdm(total=len(requests), desc=title, unit="prompt", disable=not show) as bar,
            _deferred_interrupt() as interrupted,
            self._driving() as driver,
        ):
            if driver.is_asleep:
                raise EngineError("the engine is asleep; call wake_up first")
            if driver.is_held:
                raise EngineError("an update is open; finish or abort it first")
            for request in requests:
                driver.add(request)
            while True:
                for delta in driver.turn():
                    if delta.error is None:
                        bar.update(take(delta))
                    else:
                        place = ids.index(delta.request_id)
                        failure = replace_fields(delta, error=f"prompt {place}: {delta.error}")
                if not driver.busy:
                    break
                if failure or interrupted.is_set():
                    for request_id in ids:
                        driver.abort(request_id)
        if failure:
            failure.raise_error()

    @contextmanager
    def _driving(self) -> Iterator[Driver]:
        """One caller at a time. An unforeseen error leaves the workers in doubt, so it closes."""
        with self._lock:
            if self._driver is None:
                raise EngineError("this LLM is closed")
            try:
                with self._guard():
                    yield self._driver
            except (RequestError, EngineError):
                raise
            except BaseException:
                self.close()
                raise


def _pooled(outputs: Pooled, request: Request, delta: Delta) -> PoolingRequestOutput[Pooled]:
    return PoolingRequestOutput(
        request.id, outputs, request.prompt, delta.cached_tokens, delta.weights_version
    )


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Hold Ctrl-C until the block ends, so that it can't split a turn. A second acts at once."""
    interrupted = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return

    def hold(*_: object) -> None:
        interrupted.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupted.is_set():
        raise KeyboardInterrupt

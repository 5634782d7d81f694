"""Answers the jobs that come over a replica's link, from where their journals leave off."""

import asyncio
import time
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from cluster.link.jobs import Job, Prompt
from cluster.link.server import Emit
from engine.api.call import Call, Tally
from engine.api.service import Service
from engine.api.tenants import Keys
from engine.chat.reply import ReplyPlan
from engine.frontend.chat_reader import ChatReader
from engine.frontend.chats import chat_requests
from engine.frontend.collect import Collector
from engine.frontend.journal import Journal, Opening
from engine.outputs import CompletionOutput, RequestOutput
from engine.protocol.messages import Request

GATHER_S = 0.02  # A Python client fetches each output with a Ray call, so tokens go in bunches.


class Answers:
    def __init__(self, service: Service, keys: Keys) -> None:
        self.prompts_in_flight = 0
        self._service = service
        self._engine = service.engine
        self._keys = keys

    async def answer(self, job: Job, emit: Emit) -> Any:
        journal = await asyncio.to_thread(Journal, job.journal) if job.journal else Journal()
        if isinstance(job.work, Call):
            job.work.moves = job.moves
            return await self._call(job.work, journal, emit)
        self.prompts_in_flight += 1
        try:
            if job.work.stream:
                return await self._stream(job.work, journal, emit)
            return await self._complete(job.work)
        finally:
            self.prompts_in_flight -= 1

    async def _call(self, call: Call, journal: Journal, emit: Emit) -> tuple[bytes, Tally]:
        async def write(events: bytes) -> None:
            emit(((events, call.tally), journal.take_entry()))

        # An application's own keys hold behind a gateway that has none.
        if self._keys.tenants and call.credentials is not None:
            call.tenant = self._keys.admit(call.credentials)
            call.tally.needed_key = True
        call.write = write
        call.journal = journal
        call.arrival = time.monotonic()  # The gateway's clock may be another machine's.
        try:
            return await self._service.run(call), call.tally
        finally:
            call.write = None  # Breaks a cycle that would keep the journal until a collection.

    async def _complete(self, prompt: Prompt) -> RequestOutput:
        text, request, plan = await asyncio.to_thread(self._request, prompt)
        collector = Collector(
            request, text, self._engine.intake.tokenizer, self._reader(plan, request)
        )
        async with aclosing(self._engine.generate([request])) as bunches:
            async for deltas in bunches:
                for delta in deltas:
                    collector.add(delta)
        return collector.output

    async def _stream(self, prompt: Prompt, journal: Journal, emit: Emit) -> None:
        """Each output holds only what is new."""
        text, fresh, plan = await asyncio.to_thread(self._request, prompt)
        (request,) = journal.open(Opening([fresh])).requests
        reader = self._reader(plan, request)
        if reader is not None:  # Brings its parsers to where the last replica's were.
            for delta in journal.delivered:
                reader.add(delta, CompletionOutput(delta.choice, "", []))
        remaining = journal.remaining()
        unfinished = sum(len(rest.choices) for rest in remaining)
        async with aclosing(self._engine.generate(remaining)) as bunches:
            async for deltas in bunches:
                collector = Collector(request, text, self._engine.intake.tokenizer, reader)
                for delta in deltas:
                    collector.add(delta)
                    unfinished -= delta.finish_reason is not None
                collector.output.finished = not unfinished
                journal.record(deltas)
                emit((collector.output, journal.take_entry()))
                await asyncio.sleep(GATHER_S if unfinished else 0)

    def _reader(self, plan: ReplyPlan | None, request: Request) -> ChatReader | None:
        tokenizer = self._engine.intake.tokenizer
        return ChatReader(plan, request, tokenizer) if plan and tokenizer else None

    def _request(self, prompt: Prompt) -> tuple[str | None, Request, ReplyPlan | None]:
        intake = self._engine.intake
        options: Any = {"stream": prompt.stream}
        plan = None
        if prompt.template_options is None:
            ((text, request),) = intake.requests([prompt.content], prompt.params, **options)
        else:
            options |= prompt.template_options
            ((text, request, plan),) = chat_requests(
                intake, [prompt.content], prompt.params, **options
            )
        return text, replace(request, call=prompt.call, adapter=prompt.adapter), plan

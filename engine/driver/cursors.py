"""Compiles each request's grammar and makes its cursors, on threads that stall no step."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from engine.driver.rota import Rota
from engine.errors import GrammarError
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.cursor import Cursor
from engine.protocol.messages import Request

THREADS = 2
IDLE_WAIT_SECONDS = 0.02
FIRST_STARTS = 32  # When the device is idle. The other requests start while it runs those.

Job = tuple[Request, Future[dict[int, Cursor]]]  # The cursors are by choice.


class CursorMaker:
    def __init__(self, tokenizer_json: str | None, vocab_size: int, *, warm: bool) -> None:
        self._compiler = GrammarCompiler(tokenizer_json, vocab_size) if tokenizer_json else None
        self._threads = ThreadPoolExecutor(THREADS, "quire-grammar")
        self._jobs: dict[str, Job] = {}
        self._unstarted: Rota[Job] = Rota()
        if warm and self._compiler:
            self._threads.submit(self._compiler.warm)

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def requests(self) -> list[Request]:
        return [request for request, _ in self._jobs.values()]

    def submit(self, request: Request) -> None:
        job: Job = request, Future()
        self._jobs[request.id] = job
        self._unstarted.put(request, job)
        self._threads.submit(self._run_next)

    def cancel(self, request_id: str) -> None:
        if job := self._jobs.pop(request_id, None):
            job[1].cancel()

    def take_finished(self, *, may_wait: bool) -> list[Job]:
        if self._jobs and may_wait:
            wait([future for _, future in self._jobs.values()], IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        finished = [request.id for request, future in self._jobs.values() if future.done()]
        taken = finished[:FIRST_STARTS] if may_wait else finished
        return [self._jobs.pop(request_id) for request_id in taken]

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _run_next(self) -> None:
        request, cursors = self._unstarted.take()
        if not cursors.set_running_or_notify_cancel():
            return
        try:
            cursors.set_result(self._make(request))
        except BaseException as error:  # A panic in llguidance is no `Exception`.
            cursors.set_exception(error)

    def _make(self, request: Request) -> dict[int, Cursor]:
        if self._compiler is None or request.grammar is None:
            raise GrammarError("this engine has no tokenizer")
        grammar = self._compiler.compile(request.grammar, request.stop_ids, request.thought_budget)
        cursors = {}
        for choice, output in request.choices.items():
            cursors[choice] = grammar.cursor()
            for token in output:
                cursors[choice].advance(token)
        return cursors

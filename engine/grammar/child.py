"""Child processes that translate constraints under limits of time and memory.

A thread can't be stopped inside llguidance or lark, and a stack overflow there would take the whole
server along. A child that passes a limit is ended by the kernel, and costs one request.
"""

from __future__ import annotations

import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from engine.errors import EngineError, RequestError
from engine.grammar.constraint import Calls, Constraint, Translation
from engine.grammar.limits import COMPILE_BYTES, COMPILE_SECONDS
from engine.text.formats import Notation

_MOST_CHILDREN = 8
_RECURSION_LIMIT = 4000
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from engine.grammar.child import serve; serve()"


class Children:
    """Runs each job on an idle child, or on a new one, so that a slow job holds up no other."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._places = threading.Semaphore(_MOST_CHILDREN)
        weakref.finalize(self, _end, self._idle)

    def translate(self, job: str, param: str) -> Translation:
        """`ConstraintTranslator.translate` of the arguments in `job`, one line of JSON."""
        with self._places:
            child = self._take()
            assert child.stdin
            assert child.stdout
            answer = b""
            try:
                with suppress(BrokenPipeError):
                    child.stdin.write(job.encode() + b"\n")
                    child.stdin.flush()
                    answer = child.stdout.readline()
            finally:
                if answer.endswith(b"\n"):
                    self._idle.append(child)
                else:
                    _end([child])
        if not answer.endswith(b"\n"):
            slow = child.returncode == -signal.SIGPROF
            cost = f"{COMPILE_SECONDS:g} s" if slow else "the memory allowed"
            raise RequestError(f"the constraint takes more than {cost} to compile", param)
        translation, refusal = json.loads(answer)
        if refusal:
            raise RequestError(*refusal)
        return Translation(*translation)

    def _take(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _end([child])
            return child
        # This package's root goes first, in case the working folder has an `engine` of its own.
        path = [str(Path(__file__).parents[2]), *map(str, sys.path)]
        child = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the parent's; a child leaves when its input closes.
        )
        assert child.stdout
        while (line := child.stdout.readline()) != b"ready\n":
            if not line:
                _end([child])
                raise EngineError("the process that compiles grammars didn't start; see the log")
        return child


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        with suppress(BrokenPipeError), child:
            child.kill()


def _read(part: Constraint) -> Constraint:
    """JSON has left a list and a dict in place of its `calls`."""
    if part.calls is None:
        return part
    notation, control_ids = cast(list[Any], part.calls)
    return part._replace(calls=Calls(Notation(**notation), control_ids))


def serve() -> None:
    """What a child runs: a line in, a line out."""
    from engine.grammar.translate import ConstraintTranslator

    translator = ConstraintTranslator()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS has no such limit, and a host may have set a lower one.
        resource.setrlimit(resource.RLIMIT_AS, (COMPILE_BYTES, COMPILE_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    print("ready", flush=True)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, COMPILE_SECONDS)
        given, frame = json.loads(line)
        parts = {name: _read(Constraint(*part)) for name, part in given.items()}
        try:
            answer: list[object] = [translator.translate(parts, frame), None]
        except RequestError as error:
            answer = [None, [str(error), error.param]]
        print(json.dumps(answer), flush=True)

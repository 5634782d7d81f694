"""Runs jobs that may hang in processes of their own, and says where each was when time ran out."""

import multiprocessing
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import psutil

from engine.errors import EngineError, StartupError

Result = TypeVar("Result")
Begin = Callable[[str], None]  # A job calls it with each stage, as in "joining the others".


class TrialFailed(Exception):
    """A job raised, died, ran out of time, or got a wrong result."""


@dataclass
class Running:
    name: str
    process: BaseProcess
    stage: str = "starting"


def run_together(
    jobs: Mapping[str, Callable[[Begin], Result]], *, timeout_s: float
) -> list[Result]:
    """The jobs' results, in order. However it ends, none of their processes is left."""
    deadline = time.monotonic() + timeout_s
    context = multiprocessing.get_context("spawn")
    unfinished: dict[Any, Running] = {}
    with ExitStack() as stack:
        for name, job in jobs.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(job, theirs))
            stack.enter_context(ours)
            with theirs:
                process.start()
            stack.callback(_end, process)
            unfinished[ours] = Running(name, process)
        results = _follow(unfinished, deadline)
        if unfinished:
            stages = "; ".join(f"{job.name} was {job.stage}" for job in unfinished.values())
            raise TrialFailed(f"not done in {timeout_s:g} s: {stages}")
    return [results[name] for name in jobs]


def _follow(unfinished: dict[Any, Running], deadline: float) -> dict[str, Any]:
    """Moves jobs from `unfinished` to the results, until none is left or the time is up."""
    results = {}
    while unfinished and (left_s := deadline - time.monotonic()) > 0:
        pipe: Any
        for pipe in wait(list(unfinished), left_s):
            job = unfinished[pipe]
            try:
                kind, value = pipe.recv()
            except (EOFError, ConnectionError):
                job.process.join(timeout=1)
                ending = f"died with exit code {job.process.exitcode}"
                raise TrialFailed(f"{job.name} {ending} while {job.stage}") from None
            match kind:
                case "stage":
                    job.stage = value
                case "failure":
                    raise TrialFailed(f"{job.name} failed while {job.stage}: {value}")
                case "result":
                    results[unfinished.pop(pipe).name] = value
    return results


def _work(job: Callable[[Begin], Any], pipe: Connection) -> None:
    try:
        pipe.send(("result", job(lambda stage: pipe.send(("stage", stage)))))
    except (TrialFailed, StartupError, EngineError) as error:
        pipe.send(("failure", str(error)))
    except Exception as error:
        pipe.send(("failure", " ".join(f"{type(error).__name__}: {error}".split())))
    with suppress(EOFError):  # The others may still need this one's side of a collective.
        pipe.recv()


def _end(process: BaseProcess) -> None:
    family = []
    with suppress(psutil.NoSuchProcess):
        family = psutil.Process(process.pid).children(recursive=True)
    for member in [process, *family]:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.join(timeout=5)  # One that is stuck in a driver's call may not die at once.

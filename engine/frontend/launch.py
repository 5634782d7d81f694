"""Starts workers for a driver in the caller's own process."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib.metadata import entry_points

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.frontend.model_info import ModelInfo
from engine.protocol.steps import Launcher
from engine.protocol.worker_setup import WorkerSetup


def find_launcher(config: EngineConfig) -> Launcher:
    """One rank runs in this process. More are Ray actors, reached without importing Ray here."""
    if config.tensor_parallel_size == 1:
        from engine.runtime.worker import Worker

        return Worker
    for launcher in entry_points(group="quire.launchers", name="ray"):
        return launcher.load()
    raise StartupError("tensor_parallel_size above 1 needs the quire package installed")


def find_guard(setup: WorkerSetup) -> Callable[[], AbstractContextManager[None]]:
    """What keeps the caller's torch modes from the workers. Those of other processes need none."""
    if setup.config.tensor_parallel_size > 1:
        return nullcontext
    from engine.runtime.modes import plain_modes

    return plain_modes(setup.device)


def build_kernels(config: EngineConfig) -> None:
    """Fill Triton's and FlashInfer's caches with all that these settings run. Reads no weights."""
    setup = ModelInfo.load(replace(config, load_format="dummy")).setup
    if setup.device != "cuda":
        raise StartupError("only a GPU has kernels to build, and none was found")
    find_launcher(config)(replace(setup, build_kernels=True)).close()

"""Loads the adapters of `lora_modules` into an engine that is starting."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.models.checkpoint.peft import read_adapter
from engine.protocol.commands import LoadAdapter


def first_loads(config: EngineConfig) -> list[LoadAdapter]:
    """Read them before the model, so that a wrong path costs no wait. Their ids count from 1."""
    numbered = enumerate(config.first_adapters, start=1)
    with stopping_the_start():
        return [LoadAdapter(read_adapter(each.name, each.path, id)) for id, each in numbered]


@contextmanager
def stopping_the_start() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise StartupError(f"lora_modules: {error}") from None

"""Turns the failure of a call through Ray into one of Quire's own errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import RayError, RayTaskError

from engine.api.errors import ApiError
from engine.errors import EngineError, RequestError


@contextmanager
def plain_errors(callee: str) -> Iterator[None]:
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, RequestError | EngineError | ApiError):
            raise error.cause from None
        raise EngineError(f"{callee} failed: {error.cause!r}") from error
    except RayError as error:
        raise EngineError(f"{callee} died") from error

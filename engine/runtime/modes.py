"""Keeps a caller's torch modes, such as autocast and TF32, away from a worker in its process.

They would change the scores, and the prefix cache would keep the result.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch


class TorchMode(NamedTuple):
    """One of torch's that holds for the whole process."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    plain: tuple[Any, ...]  # The values that change nothing. The first is set for any other.

    @classmethod
    def attribute(cls, owner: Any, name: str, *plain: Any) -> "TorchMode":
        return cls(partial(getattr, owner, name), partial(setattr, owner, name), plain)


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # The caller has used `fp32_precision` instead.
        return "highest"


def _determinism() -> tuple[bool, bool]:
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warns


def _set_determinism(value: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(value[0], warn_only=value[1])


TORCH_MODES = (
    TorchMode(torch.get_default_dtype, torch.set_default_dtype, (torch.float32,)),
    # It writes the next two as well, so it comes before them.
    TorchMode(_matmul_precision, torch.set_float32_matmul_precision, ("highest",)),
    TorchMode.attribute(torch.backends.cuda.matmul, "fp32_precision", "ieee", "none"),
    TorchMode.attribute(torch.backends.mkldnn.matmul, "fp32_precision", "ieee", "none"),  # type: ignore[attr-defined]
    TorchMode.attribute(torch.backends.cuda.matmul, "allow_fp16_accumulation", False),
    TorchMode(_determinism, _set_determinism, ((False, False),)),
)


class _ProcessSettings:
    """They are plain from when the first engine enters until the last one has left."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._callers: list[Any] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._callers = [setting.read() for setting in TORCH_MODES]
                for setting in TORCH_MODES:
                    if setting.read() not in setting.plain:
                        setting.write(setting.plain[0])
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                for setting, value in zip(TORCH_MODES, self._callers, strict=True):
                    if setting.read() != value:
                        setting.write(value)


_PROCESS_SETTINGS = _ProcessSettings()  # One for the process, as they are.


def plain_modes(device: str) -> Callable[[], AbstractContextManager[None]]:
    """Makes blocks in which torch acts as in a fresh process, on the card that is current now."""
    stream = torch.cuda.default_stream() if device == "cuda" and torch.cuda.is_available() else None

    @contextmanager
    def block() -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_PROCESS_SETTINGS)
            stack.enter_context(torch._C.DisableTorchFunction())  # The default device is one such.
            stack.enter_context(torch._C._DisableTorchDispatch())
            stack.enter_context(torch.autocast("cpu", enabled=False))
            if stream is not None:
                stack.enter_context(torch.autocast("cuda", enabled=False))
                stack.enter_context(torch.cuda.stream(stream))
            yield

    return block

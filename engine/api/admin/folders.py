"""Keeps the folders that a request may name under one root."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from engine.errors import RequestError, StartupError
from engine.models.checkpoint.source import find_weights


def checkpoint_under(root: Path | None, given: str) -> str:
    """The whole path of a checkpoint. No link, and no index of shards, may lead out of `root`."""
    return _folder_under(root, given, "weight_dir", further_files=find_weights)


def adapter_under(root: Path | None, given: str) -> str:
    return _folder_under(root, given, "lora_path", further_files=lambda _: ())


def _folder_under(
    root: Path | None, given: str, param: str, further_files: Callable[[str], Iterable[Path]]
) -> str:
    if root is None:
        raise RequestError("this server reads no folder; start it with weights_root", param)
    try:
        root = root.resolve()
        folder = _inside(root, root / given)
        for path in folder.iterdir():
            _inside(root, path)
        for path in further_files(str(folder)):
            _inside(root, path)
    except (OSError, ValueError, TypeError, RecursionError, StartupError) as error:
        raise RequestError(f"can't use {given!r:.200}: {error!s:.300}", param) from None
    return str(folder)


def _inside(root: Path, path: Path) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root):
        raise ValueError(f"{path.name!r} lies outside weights_root")
    return real

"""Find a model's files: in a folder, or on the Hugging Face Hub."""

import json
import os
from dataclasses import replace
from pathlib import Path

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.models.checkpoint.hub import download, find_commit, newest_commit, split_pin

CONFIG_FILES = ["config.json", "generation_config.json", "hf_quant_config.json", "modules.json"]
WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}


def checkpoint_name(config: EngineConfig) -> str:
    """Which weights these settings load, however a folder's path is spelled."""
    path = os.path.expanduser(config.model)
    place = os.path.realpath(path) if os.path.isdir(path) else config.model
    asked, _ = split_pin(config.revision or "")
    revision = f" at {asked}" if asked else ""
    return place + revision + (" with dummy weights" if config.load_format == "dummy" else "")


def pinned_name(config: EngineConfig) -> str:
    """`checkpoint_name`, with the commit that it is pinned to, if any. Stored batches hold it."""
    _, commit = split_pin(config.revision or "")
    has_commit = commit and config.load_format != "dummy"
    return checkpoint_name(config) + (f"@{commit}" if has_commit else "")


def is_same_checkpoint(one: str, other: str) -> bool:
    """Of two `pinned_name`s. The commit decides, if both have one."""
    (name, commit), (other_name, other_commit) = split_pin(one), split_pin(other)
    return commit == other_commit if commit and other_commit else name == other_name


def pin_commits(config: EngineConfig) -> EngineConfig:
    """Settings that name the same files for ever. Pinned ones and folders stay as they are."""
    asked, commit = split_pin(config.revision or "")
    if not commit and _is_hub_name(config.model):
        name, commit = split_pin(config.model)
        commit = commit or find_commit(name, config.revision)
        config = replace(config, revision=f"{asked}@{commit}")
    tokenizer = None if config.skip_tokenizer_init else config.tokenizer
    if tokenizer and _is_hub_name(tokenizer) and not split_pin(tokenizer)[1]:
        config = replace(config, tokenizer=f"{tokenizer}@{find_commit(tokenizer, None)}")
    return config


def pin_newest(model: str) -> str:
    """A name for what a repository holds now. Any other text is left for its reader to judge."""
    if not _is_hub_name(model) or split_pin(model)[1]:
        return model
    commit = newest_commit(model)
    return f"{model}@{commit}" if commit else model


def locate(model: str, revision: str | None = None) -> tuple[str, str | None]:
    """A name and a revision as the Hub's client takes them: a pin becomes the revision."""
    if not _is_hub_name(model):
        return model, None
    name, commit = split_pin(model)
    return name, commit or split_pin(revision or "")[1] or revision


def find_model(model: str, revision: str | None = None) -> Path:
    """The folder that holds the model's configs. Fetches no weights."""
    folder = _fetch(model, revision, CONFIG_FILES)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json; give a model in transformers' format")
    return folder


def find_file(model: str, revision: str | None, name: str) -> Path | None:
    path = _fetch_optional(model, revision, [name]) / name
    return path if path.is_file() else None


def find_adapter_file(adapter: str, name: str) -> Path | None:
    path = _fetch(adapter, None, [name]) / name
    return path if path.is_file() else None


def list_weights(model: str, revision: str | None, load_format: str) -> set[str]:
    """The tensors' names. If they are in shards, this fetches only the index."""
    for name in WEIGHT_FILES.values():
        if index := find_file(model, revision, f"{name}.index.json"):
            return set().union(*_list_shards(index).values())
    from engine.models.checkpoint.files import open_tensors  # It imports torch.

    return set(open_tensors(find_weights(model, revision, load_format)))


def find_weights(
    model: str, revision: str | None = None, load_format: str = "auto"
) -> dict[Path, set[str]]:
    """The checkpoint's weight files, each with the tensors that an index gives it, if there is one.

    Repositories may hold several copies; one is fetched.
    """
    names = [name for kind, name in WEIGHT_FILES.items() if load_format in ("auto", kind)]
    for name in names:
        index_name = f"{name}.index.json"
        folder = _fetch_optional(model, revision, [name, index_name])
        if (folder / name).is_file():
            return {folder / name: set()}
        if (folder / index_name).is_file():
            shards = _list_shards(folder / index_name)
            folder = _fetch(model, revision, list(shards))
            return {folder / shard: tensors for shard, tensors in shards.items()}
    raise StartupError(
        f"{model} has no {' or '.join(names)}, whole or sharded; "
        "load_format 'dummy' runs without weights"
    )


def _list_shards(index: Path) -> dict[str, set[str]]:
    shards: dict[str, set[str]] = {}
    try:
        for tensor, shard in json.loads(index.read_bytes())["weight_map"].items():
            shards.setdefault(shard, set()).add(tensor)
        return dict(sorted(shards.items()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is not a readable index of shards: {error!r}") from error


def _fetch_optional(model: str, revision: str | None, files: list[str]) -> Path:
    """The Hub's client warns if it finds none of them, so this adds one that every model has."""
    return _fetch(model, revision, [*files, "config.json"])


def _fetch(model: str, revision: str | None, files: list[str]) -> Path:
    """The model's folder, holding those of `files` that the model has."""
    path = os.path.expanduser(model)  # Unlike pathlib, `os.path` takes any text.
    if os.path.isdir(path):
        return Path(path)
    if not _is_hub_name(model):
        raise StartupError(f"{model!r} is not a folder; give a model's folder or its Hub name")
    return download(*locate(model, revision), files)


def _is_hub_name(model: str) -> bool:
    is_path = model.startswith((".", "/", "~")) or model.count("/") > 1
    return not is_path and not os.path.exists(model)

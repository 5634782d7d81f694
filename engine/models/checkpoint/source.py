"""Find a model's files: in a folder, or on the Hugging Face Hub."""

import json
import os
from pathlib import Path

from engine.config import EngineConfig
from engine.errors import StartupError
from engine.progress import Download

CONFIG_FILES = ["config.json", "generation_config.json", "hf_quant_config.json"]
WEIGHT_FILES = {"safetensors": "model.safetensors", "pt": "pytorch_model.bin"}


def checkpoint_name(config: EngineConfig) -> str:
    """Which weights these settings load, however a folder's path is spelled. Batches store it."""
    path = os.path.expanduser(config.model)
    place = os.path.realpath(path) if os.path.isdir(path) else config.model
    revision = f" at {config.revision}" if config.revision else ""
    return place + revision + (" with dummy weights" if config.load_format == "dummy" else "")


def find_model(model: str, revision: str | None = None) -> Path:
    """The folder that holds the model's configs. Fetches no weights."""
    folder = _fetch(model, revision, CONFIG_FILES)
    if not (folder / "config.json").is_file():
        raise StartupError(f"{model} has no config.json; give a model in transformers' format")
    return folder


def find_weights(model: str, revision: str | None = None, load_format: str = "auto") -> list[Path]:
    """The checkpoint's weight files. Repositories may hold several copies; one is fetched."""
    names = [name for kind, name in WEIGHT_FILES.items() if load_format in ("auto", kind)]
    for name in names:
        index_name = f"{name}.index.json"
        folder = _fetch(model, revision, [name, index_name])
        if (folder / name).is_file():
            return [folder / name]
        if (folder / index_name).is_file():
            shards = _list_shards(folder / index_name)
            folder = _fetch(model, revision, shards)
            return [folder / shard for shard in shards]
    raise StartupError(
        f"{model} has no {' or '.join(names)}, whole or sharded; "
        "load_format 'dummy' runs without weights"
    )


def _list_shards(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise StartupError(f"{index} is not a readable index of shards: {error!r}") from error


def _fetch(model: str, revision: str | None, files: list[str]) -> Path:
    """The model's folder, holding those of `files` that the model has."""
    path = os.path.expanduser(model)  # Unlike pathlib, `os.path` takes any text.
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise StartupError(f"{model!r} is not a folder; give a model's folder or its Hub name")

    from huggingface_hub import errors, snapshot_download  # Slow, and folders don't need it.

    try:
        return Path(
            snapshot_download(model, revision=revision, allow_patterns=files, tqdm_class=Download)
        )
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{model} is gated; accept its licence on the Hub, then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{model} has no revision {revision!r} on the Hub") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{model!r} is neither a folder nor a model on the Hub; "
            "check the name, or run `hf auth login` if it is private"
        ) from error
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{model!r} is not a folder and could not be fetched from the Hub; "
            f"check the name and the network ({reason})"
        ) from error

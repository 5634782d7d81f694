"""Talks to the Hugging Face Hub: which commit a name means, and patience when the Hub is busy.

A pin is `@` and a commit, after a repository's name or a revision. Whoever reads a pinned name gets
the same files, whatever has been pushed since.
"""

import logging
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from engine.errors import StartupError
from engine.progress import Download

COMMIT = "[0-9a-f]{40}"
PAUSES_S = (1, 2, 4, 8, 16, 32)
LONGEST_PAUSE_S = 60

Result = TypeVar("Result")
log = logging.getLogger("quire")


def split_pin(text: str) -> tuple[str, str | None]:
    """What was asked for, and the commit if it has been pinned."""
    match = re.fullmatch(f"(.*)@({COMMIT})", text)
    return (match[1], match[2]) if match else (text, None)


def find_commit(name: str, revision: str | None) -> str:
    """Ask the Hub. If it doesn't answer, the commit that this machine last saw will do."""
    if revision and re.fullmatch(COMMIT, revision):
        return revision
    from huggingface_hub import errors, resolve_revision  # Slow, and folders don't need it.

    def ask() -> str:
        try:
            return resolve_revision(name, revision=revision).resolved
        except errors.RevisionNotFoundError:
            raise
        except errors.HfHubHTTPError as error:
            with suppress(errors.RevisionResolutionError):
                commit = resolve_revision(name, revision=revision, local_files_only=True).resolved
                status = error.response.status_code
                log.warning("The Hub answered %d; using %s as it was cached", status, name)
                return commit
            raise

    with _plain_errors(name, revision):
        return patiently(ask)


def newest_commit(name: str) -> str | None:
    """Never from the cache, which would miss a push. None if the Hub won't tell this machine."""
    from huggingface_hub import model_info

    try:
        return patiently(lambda: model_info(name, timeout=LONGEST_PAUSE_S)).sha
    except Exception as error:  # The Hub's client lets its HTTP library's own errors through.
        if _busy_response(error) is None:
            return None
        raise StartupError(f"the Hub is too busy to say what {name} holds; try again") from error


def download(name: str, revision: str | None, files: list[str]) -> Path:
    """The folder in the cache, holding those of `files` that the repository has."""
    from huggingface_hub import snapshot_download

    def fetch() -> Any:
        return snapshot_download(name, revision=revision, allow_patterns=files, tqdm_class=Download)

    with _plain_errors(name, revision):
        return Path(patiently(fetch))


def patiently(call: Callable[[], Result]) -> Result:
    """Call again while the cause of a failure is a 429 or a server's error."""
    for pause in PAUSES_S:
        try:
            return call()
        except Exception as error:
            if (response := _busy_response(error)) is None:
                raise
        asked = response.headers.get("Retry-After", "")
        # Replicas that were refused together shouldn't come back together.
        seconds = int(asked) if asked.isdecimal() else pause * random.uniform(0.5, 1.5)
        seconds = min(seconds, LONGEST_PAUSE_S)
        log.warning("The Hub answered %d; trying again in %.0f s", response.status_code, seconds)
        time.sleep(seconds)
    return call()


def _busy_response(error: BaseException | None) -> Any:
    while error is not None:
        response = getattr(error, "response", None)
        status = getattr(response, "status_code", 0)
        if status == 429 or status >= 500:
            return response
        error = error.__cause__
    return None


@contextmanager
def _plain_errors(name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError as error:
        raise StartupError(
            f"{name} is gated; accept its licence on the Hub, "
            "then set HF_TOKEN or run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise StartupError(f"{name} has no revision {revision!r} on the Hub") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise StartupError(
            f"{name!r} is neither a folder nor a model on the Hub; "
            "check the name, or set HF_TOKEN or run `hf auth login` if it is private"
        ) from error
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{name!r} is not a folder and could not be fetched from the Hub; "
            f"check the name and the network ({reason})"
        ) from error

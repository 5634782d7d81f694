"""`quire chat`: a conversation with a running server, in the terminal."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from engine.errors import EngineError, RequestError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # They would steer the terminal.


def run(options: dict[str, Any]) -> None:
    url = options["url"].rstrip("/").removesuffix("/v1")
    key = options.get("api_key") or os.environ.get("QUIRE_API_KEY")
    server = Server(url if "://" in url else f"http://{url}", key)
    body: dict[str, Any] = {
        "model": options.get("model") or server.first_model(),
        "max_tokens": options.get("max_tokens"),
        "stream": True,
    }
    system = options.get("system_prompt")
    history = [{"role": "system", "content": system}] if system else []
    for message in [options["quick"]] if "quick" in options else _typed(body["model"]):
        messages = [*history, {"role": "user", "content": message}]
        answer = ""
        try:
            for delta in server.stream(body | {"messages": messages}):
                answer += delta.get("content") or ""
                text = (delta.get("reasoning_content") or "") + (delta.get("content") or "")
                print(CONTROL_CHARACTERS.sub("\ufffd", text), end="", flush=True)
        except KeyboardInterrupt:
            pass  # It stops this answer, not the conversation.
        except RequestError as error:
            if "quick" in options:
                raise
            print(f"quire: {error}", file=sys.stderr)
            continue
        print()
        history = [*messages, {"role": "assistant", "content": answer}]


def _typed(model: str) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (It gives `input` line editing.)
    print(f"Talking to {model}. Ctrl-C stops an answer, Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line


class Server:
    def __init__(self, url: str, key: str | None) -> None:
        self._url = url
        self._headers = {"Content-Type": "application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}"

    def first_model(self) -> str:
        with self._open("/v1/models") as response:
            try:
                return json.load(response)["data"][0]["id"]
            except (ValueError, LookupError, TypeError):
                raise EngineError(f"{self._url} lists no model") from None

    def stream(self, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with self._open("/v1/chat/completions", body) as lines, suppress(OSError, HTTPException):
            for line in lines:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    if "error" in (event := json.loads(line[6:])):
                        raise EngineError(event["error"]["message"])
                    yield from (choice["delta"] for choice in event["choices"])
        raise EngineError("the answer was cut short")

    def _open(self, path: str, body: dict[str, Any] | None = None) -> HTTPResponse:
        try:
            data = json.dumps(body).encode() if body else None
            return urlopen(Request(self._url + path, data, self._headers))
        except HTTPError as error:
            message = f"{self._url}{path} answered {error.code}"
            with suppress(ValueError, LookupError, TypeError):
                message = json.load(error)["error"]["message"]
            raise RequestError(message) from None
        except (OSError, ValueError, HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise EngineError(
                f"can't reach {self._url} ({reason}); start `quire serve`, or pass --url"
            ) from None

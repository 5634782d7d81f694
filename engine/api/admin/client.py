"""A trainer's client of a server's admin routes."""

import json
import os
from collections.abc import Iterable
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from engine.errors import EngineError, RequestError
from engine.frontend.new_weights import is_checkpoint, is_transfer
from engine.protocol.commands import AbortRequests, PauseMode, WakeUp


class AdminClient:
    """The controls of `AsyncLLM`, as plain calls. `model` is needed where several are served."""

    def __init__(self, url: str, admin_key: str, *, model: str | None = None) -> None:
        self._url = url.rstrip("/")
        self._query = "" if model is None else "?" + urlencode({"model": model})
        key = admin_key.strip()  # urllib would refuse a file's last newline, and quote the key.
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}

    def pause_generation(self, *, mode: PauseMode = "abort", clear_cache: bool = True) -> None:
        self._ask("pause", {"mode": mode, "clear_cache": clear_cache})

    def resume_generation(self) -> None:
        self._ask("resume", {})

    def is_paused(self) -> bool:
        return self._ask("is_paused")["is_paused"]

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        self._ask("sleep", {"level": level, "mode": mode})

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        self._ask("wake_up", {"tags": WakeUp.of(tags).tags})

    def is_sleeping(self) -> bool:
        return self._ask("is_sleeping")["is_sleeping"]

    def reload_weights(self) -> None:
        self.collective_rpc("reload_weights")

    def collective_rpc(self, method: str) -> None:
        self._ask("collective_rpc", {"method": method})

    def abort(self, request_id: str | Iterable[str]) -> int:
        ids = list(AbortRequests.of(request_id).labels or ())
        return self._ask("abort_requests", {"request_ids": ids})["aborted"] if ids else 0

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        self._ask("reset_prefix_cache", {"reset_running_requests": reset_running_requests})

    def get_world_size(self) -> int:
        return self._ask("get_world_size")["world_size"]

    def get_weight_version(self) -> str:
        return self._ask("weight_info")["weight_version"]

    def init_weight_transfer_engine(self, request: Any, *, trainer_id: str | None = None) -> None:
        self._ask("init_weight_transfer_engine", {**request, "trainer_id": trainer_id})

    def shutdown_weight_transfer_engine(self) -> None:
        self._ask("shutdown_weight_transfer_engine", {})

    def start_weight_update(self, *, trainer_id: str | None = None) -> None:
        self._ask("start_weight_update", {"trainer_id": trainer_id})

    def update_weights(self, weights: Any, *, trainer_id: str | None = None) -> int:
        """A folder under the server's `weights_root`, or `{"update_info": ...}`."""
        if is_checkpoint(weights):
            weights = {"weight_dir": os.fsdecode(weights)}
        elif not is_transfer(weights):
            raise RequestError("tensors don't go over HTTP; use a GroupSender or an IpcSender")
        return self._ask("update_weights", {**weights, "trainer_id": trainer_id})["weights_version"]

    def finish_weight_update(
        self, weight_version: str | None = None, *, trainer_id: str | None = None
    ) -> int:
        body = {"weight_version": weight_version, "trainer_id": trainer_id}
        return self._ask("finish_weight_update", body)["weights_version"]

    def abort_weight_update(self, *, trainer_id: str | None = None) -> None:
        self._ask("abort_weight_update", {"trainer_id": trainer_id})

    def load_lora_adapter(
        self, lora_name: str, lora_path: str | os.PathLike, *, load_inplace: bool = False
    ) -> None:
        """From a folder under the server's `weights_root`."""
        body = {"lora_name": lora_name, "lora_path": os.fsdecode(lora_path)}
        self._ask("v1/load_lora_adapter", body | {"load_inplace": load_inplace})

    def unload_lora_adapter(self, lora_name: str) -> None:
        self._ask("v1/unload_lora_adapter", {"lora_name": lora_name})

    def _ask(self, route: str, body: Any = None) -> dict[str, Any]:
        """It is never sent twice, and waits for as long as running requests take."""
        data = None if body is None else json.dumps(body).encode()
        try:
            with urlopen(
                Request(f"{self._url}/{route}{self._query}", data, self._headers)
            ) as reply:
                return json.load(reply)
        except HTTPError as error:
            with error:
                message = f"/{route} answered {error.code}: {error.read().decode():.1000}"
            raise (RequestError if error.code < 500 else EngineError)(message) from None
        except OSError as error:
            raise EngineError(f"/{route} got no answer: {error}") from None

"""Real engines and HTTP servers for tests, on loopback and on a thread of the test's process."""

import asyncio
import json
import threading
import time
from contextlib import contextmanager
from functools import cached_property

import httpx
import openai
import uvicorn

from cluster.keys import load_keys
from engine.api.app import build_app
from engine.api.responses.store import Retention
from engine.api.service import Service
from engine.api.standalone import bind
from engine.config import EngineConfig
from engine.frontend.async_engine import AsyncEngine

NAME = "tiny"


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def named_events(text):
    """The events of a Responses or Messages stream."""
    *events, rest = text.split("\n\n")
    assert rest == ""
    found = []
    for event in events:
        name, data = event.split("\n")
        found.append(strict_json(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Server:
    """Clients of one server: `openai` is the SDK's, `http` a plain one."""

    def __init__(self, url, service=None, api_key=None):
        self.url, self.service, self.api_key = url, service, api_key
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0)

    @cached_property
    def anthropic(self):
        import anthropic  # It takes a second, and few tests need it.

        return anthropic.Anthropic(base_url=self.url, api_key=self.api_key or "none", max_retries=0)

    def post(self, **body):
        """Posts to the chat route if the body has messages, and to completions if not."""
        route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.http.post(route, json=body)

    def ask(self, **body):
        response = self.post(**body)
        assert response.status_code == 200, response.text
        return strict_json(response.text)

    def stream(self, **body):
        """The chunks of a stream that ends well."""
        response = self.post(**body, stream=True)
        assert response.status_code == 200, response.text
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [strict_json(event.removeprefix("data: ")) for event in events]


class EngineThread:
    """An engine on an event loop of its own. Any number of servers may share it."""

    def __init__(self, model, **settings):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        usual = {"served_model_name": NAME, "device": "cpu", "num_gpu_blocks_override": 2048}
        self.engine = self.run(
            AsyncEngine.start(EngineConfig(model=str(model), **usual | settings))
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self.engine.close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    @contextmanager
    def serve(
        self,
        *,
        api_key=None,
        keys=None,
        batch_dir=None,
        drain=None,
        origins=(),
        retention=Retention(),
        **options,
    ):
        service = Service(self.engine, **options)
        keys = keys or load_keys(api_key, path=None)
        app = build_app(
            service,
            keys=keys,
            batch_dir=batch_dir,
            drain=drain,
            allowed_origins=origins,
            retention=retention,
        )
        with self.serve_app(app) as url:
            yield Server(url, service, api_key)

    @contextmanager
    def serve_app(self, app):
        settings = uvicorn.Config(app, log_config=None, access_log=False, ws="none")
        server, listener = uvicorn.Server(settings), bind("127.0.0.1", 0)
        serving = asyncio.run_coroutine_threadsafe(server.serve([listener]), self._loop)
        wait_until(lambda: server.started or serving.done())
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            serving.result()

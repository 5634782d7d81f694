"""Commands as a user runs them, and streams whose endings can be counted."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import Server
from tests.tiny import tiny_tokenizer

ROOT = Path(__file__).parents[2]
PATIENCE_S = 280
# -P leaves the working folder off the import path, as the installed command does.
QUIRE = [sys.executable, "-P", "-m", "cluster"]


def eventually(condition, seconds=PATIENCE_S):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.25)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(**more):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path} | more


def quiet_ray(home):
    """For a Ray that isn't Quire's own: without these, it asks cloud metadata addresses."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def quire(*words, input=None, **variables):
    return subprocess.run(
        [*QUIRE, *map(str, words)],
        input=input,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )


class Running:
    """A command in the background. Whatever it starts is marked, so that none is left behind."""

    def __init__(self, command, cwd=None, **variables):
        self._mark = uuid.uuid4().hex
        self._log = Path(tempfile.gettempdir(), f"quire-test-{self._mark}.log")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=cwd,
                # Ray's processes keep their environment readable only with SPT_NOENV.
                env=environment(QUIRE_TEST_MARK=self._mark, SPT_NOENV="1", **variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(subprocess.TimeoutExpired):
            self.stop()
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        print(self.output[-8000:])
        self._log.unlink()

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    def printed(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return eventually(found)

    def processes(self, title=""):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_ours = process.environ().get("QUIRE_TEST_MARK") == self._mark
                if is_ours and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def haproxies(self):
        return [process for process in self.processes("haproxy.cfg") if process.name() == "haproxy"]

    def press_ctrl_c(self):
        """A terminal signals the command's children too."""
        os.killpg(self.process.pid, signal.SIGINT)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60)


@contextmanager
def quire_serve(*words, api_key=None, command=QUIRE, cwd=None):
    with (
        tempfile.TemporaryDirectory() as batches,
        Running([*command, "serve", "--port", 0, "--batch-dir", batches, *words], cwd) as running,
    ):
        server = Server(running.printed(r"Serving .* at (\S+)\n")[1], api_key=api_key)
        server.running = running
        if "--standalone" not in words:
            server.address = running.printed(r"connect\('(.+)'\)")[1]
        yield server


def metric(server, name, **labels):
    """Each replica's value."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        sample.labels.get("replica"): sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    }


def greedy_tokens(folder, prompt, count):
    """What transformers makes of a prompt of token ids."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens, size = list(prompt), len(tiny_tokenizer())  # Ids past it are never sampled.
    with torch.no_grad():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1, :size].argmax()))
    return tokens[len(prompt) :]


def read_stream(server, body, on_token=lambda: None):
    """How a stream ended ("finished", "error event", "cut" or a status), and its tokens."""
    tokens, finished = [], False
    body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "stream": True} | body
    with (
        suppress(httpx.RemoteProtocolError, httpx.ReadError),
        server.http.stream("POST", "/v1/completions", json=body, timeout=PATIENCE_S) as response,
    ):
        if response.status_code != 200:
            return response.status_code, tokens
        for line in filter(None, response.iter_lines()):
            if line == "data: [DONE]":
                assert finished
                return "finished", tokens
            event = json.loads(line.removeprefix("data: "))
            if "error" in event:
                return "error event", tokens
            tokens += event["choices"][0].get("token_ids") or []
            finished = bool(event["choices"][0]["finish_reason"])
            on_token()
    assert not finished
    return "cut", tokens


def streams_through(server, bodies, fault):
    """Call `fault` once every stream has had a token. Returns each one's ending and tokens."""
    return through(server, read_stream, bodies, fault)


def through(server, read, bodies, fault):
    """`read` each body at once, and call `fault`, if there is one, when all have begun."""
    started = [threading.Event() for _ in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        streams = [
            pool.submit(read, server, body, event.set)
            for body, event in zip(bodies, started, strict=True)
        ]
        for stream, event in zip(streams, started, strict=True):
            stream.add_done_callback(lambda _, event=event: event.set())
        if fault:
            assert all(event.wait(PATIENCE_S) for event in started)
            ended = [stream.result() for stream in streams if stream.done()]
            assert not ended, "make the streams longer"
            fault()
        return [stream.result() for stream in streams]

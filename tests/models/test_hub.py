"""Sharded checkpoints from a Hub on loopback, through the real `huggingface_hub`."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from tests.models.harness import decoder_logits, load_decoder, load_reference
from tests.tiny import save_tiny

NAME, COMMIT = "someone/sharded", "1" * 40
FETCH = f"""
from engine.models.checkpoint.source import find_model, find_weights
find_weights({NAME!r})
print(find_model({NAME!r}))
"""


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as one model, and lists the downloads in `server.sent`."""

    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        body = self.answer()
        if "/resolve/" in self.path:
            self.server.sent.append(self.path.rpartition("/")[2])
        self.wfile.write(body)

    def answer(self):
        path, files = urlsplit(self.path).path, sorted(self.server.folder.iterdir())
        if "/resolve/" in path:
            body = (self.server.folder / path.rpartition("/")[2]).read_bytes()
        elif "/tree/" in path:
            sizes = {file.name: file.stat().st_size for file in files}
            tree = [{"type": "file", "path": n, "size": sizes[n], "oid": COMMIT} for n in sizes]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": file.name} for file in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.sent = tmp_path / "published", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_one_copy_of_the_shards_is_fetched_once_and_then_loads_offline(hub, tmp_path):
    whole = save_tiny(tmp_path / "whole", tokenizer=False)
    expected = decoder_logits(load_decoder(whole))
    load_reference(whole).save_pretrained(hub.folder, max_shard_size="90KB")
    needed = sorted(file.name for file in hub.folder.iterdir())
    assert sum(name.endswith(".safetensors") for name in needed) > 2
    for name in ("consolidated.safetensors", "pytorch_model.bin"):
        (hub.folder / name).write_text("another copy of the weights")

    # The Hub's client reads these at import, so each fetch is a process of its own.
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    for offline in "001":
        command = [sys.executable, "-c", FETCH]
        folder = subprocess.check_output(command, env=env | {"HF_HUB_OFFLINE": offline}, text=True)
        assert sorted(hub.sent) == needed
        assert torch.equal(decoder_logits(load_decoder(Path(folder.strip()))), expected)

"""An update by CUDA IPC through a server's routes."""

import pytest
from safetensors.torch import load_file

from cluster.keys import load_keys
from engine import AdminClient, IpcSender
from tests.servers import EngineThread
from tests.tiny import save_tiny
from tests.transfer.harness import PROMPT, SMALL

pytestmark = pytest.mark.gpu
ON_CARD = {"device": "cuda", "attention_backend": "torch", "skip_tokenizer_init": True}


def served(server):
    (choice,) = server.ask(prompt=PROMPT, max_tokens=8, temperature=0, logprobs=0)["choices"]
    return choice["logprobs"]["token_logprobs"]


def test_ipc_reaches_a_server_that_is_awake_or_waking(tmp_path):
    folders = [save_tiny(tmp_path / str(seed), seed=seed, tokenizer=False) for seed in (0, 1)]
    own, other = (load_file(folder / "model.safetensors", "cuda") for folder in folders)
    with (
        EngineThread(folders[0], enable_sleep_mode=True, **ON_CARD | SMALL) as thread,
        thread.serve(keys=load_keys(None, None, admin_key="boss")) as server,
        IpcSender(admin := AdminClient(server.url, "boss")) as sender,
    ):
        fresh = served(server)
        sender.send(other)
        assert served(server) != fresh
        admin.sleep(2)
        admin.wake_up(["weights"])
        assert sender.send(own) == 2
        admin.wake_up(["kv_cache"])
        assert served(server) == fresh

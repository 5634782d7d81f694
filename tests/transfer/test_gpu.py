"""Updates on a card: by CUDA IPC from this process, by a group, and from a caller's own stream."""

import base64

import msgspec
import pytest
import torch
from safetensors.torch import load_file
from torch import distributed

from engine import LLM, GroupSender, IncompleteWeightsError, IpcSender, RequestError
from engine.transfer import buckets, ipc
from engine.transfer.group import TransferGroup
from engine.transfer.senders import describe
from tests.tiny import save_tiny
from tests.transfer.harness import SMALL, LoopThread, from_one_buffer, scores

pytestmark = pytest.mark.gpu
ON_CARD = {"device": "cuda", "attention_backend": "torch", "skip_tokenizer_init": True}
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two models: each one's folder, its tensors on the card, and a fresh load's scores."""
    found = []
    for seed in (0, 1):
        folder = save_tiny(tmp_path_factory.mktemp("ipc"), seed=seed, tokenizer=False)
        with LLM(folder, **ON_CARD | SMALL) as fresh:
            found.append((folder, load_file(folder / "model.safetensors", "cuda"), scores(fresh)))
    assert found[0][2] != found[1][2]
    return found


@pytest.fixture(scope="module")
def engine(versions):
    with LoopThread(versions[0][0], **ON_CARD) as engine:
        yield engine


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 50_000)


def test_ipc_gives_a_fresh_loads_scores_and_the_buffer_back(engine, versions):
    held = torch.cuda.memory_allocated()
    with IpcSender(engine.controls) as sender:
        for _, tensors, expected in reversed(versions):
            sender.send(from_one_buffer(tensors))
            assert scores(engine) == expected
    torch.cuda.ipc_collect()
    assert torch.cuda.memory_allocated() == held


def test_a_nan_by_ipc_stops_serving_until_the_weights_are_sent_again(engine, versions):
    _, tensors, expected = versions[1]
    spoilt = {name: tensors[name] for name in sorted(tensors)} | {NORM: tensors[NORM] * torch.nan}
    with IpcSender(engine.controls) as sender:
        with pytest.raises(RequestError, match=f"{NORM} holds a NaN"):
            sender.send(spoilt)
        with pytest.raises(IncompleteWeightsError):
            scores(engine)
        sender.send(tensors)
    assert scores(engine) == expected


@pytest.mark.parametrize("fault", ["card", "size", "handle"])
def test_a_wrong_handle_is_refused_and_harms_nothing(engine, versions, fault):
    before = scores(engine)
    transfer = describe({NORM: versions[0][1][NORM]})
    buffer = torch.zeros(ipc.buffer_size(transfer), dtype=torch.uint8, device="cuda")
    ((card, handle),) = msgspec.to_builtins(ipc.share(buffer)).items()
    memory = base64.b64decode(handle["memory"])
    blank = base64.b64encode(memory[:2] + bytes(len(memory) - 2)).decode()
    handles, message = {
        "card": ({"another": handle}, "no buffer on the engine's card"),
        "size": ({card: handle | {"size": 8}}, "their buffer has 8"),
        "handle": ({card: handle | {"memory": blank}}, "did not arrive"),
    }[fault]
    engine.controls.start_weight_update()
    info = msgspec.to_builtins(transfer) | {"ipc_handles": handles}
    with pytest.raises(RequestError, match=message):
        engine.controls.update_weights({"update_info": info})
    engine.controls.reset_prefix_cache()
    assert scores(engine) == before


def test_an_engine_on_a_card_takes_weights_by_gloo(engine, versions):
    _, tensors, expected = versions[0]
    with GroupSender(engine.controls, backend="gloo") as sender:
        sender.send(tensors)
    assert scores(engine) == expected


def test_an_nccl_group_of_one_opens_broadcasts_and_closes():
    group = TransferGroup(distributed.HashStore(), 0, 1, "nccl", timeout_s=20)
    values = torch.arange(5, device="cuda").bfloat16()
    group.wait(group.broadcast(values))
    group.close()
    assert (group.device.type, values.tolist()) == ("cuda", [0, 1, 2, 3, 4])


def test_tensors_that_a_callers_stream_is_still_writing_arrive_whole(versions):
    _, tensors, expected = versions[1]
    with LLM(versions[0][0], **ON_CARD | SMALL) as llm, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        llm.update_weights(from_one_buffer(tensors))
        assert scores(llm) == expected

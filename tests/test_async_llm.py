"""One `AsyncLLM`, steered as a trainer would: pauses, aborts, and weights by a gloo group."""

import asyncio
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from engine import (
    LLM,
    AsyncLLM,
    EngineConfig,
    EngineError,
    GroupSender,
    IncompleteWeightsError,
    RequestError,
    SamplingParams,
    StartupError,
)
from engine.transfer import buckets
from tests.cluster.running import ROOT, free_port
from tests.conftest import SMALL_MODEL
from tests.models.harness import load_reference, reference_logits
from tests.servers import wait_until
from tests.tiny import save_tiny
from tests.transfer.harness import PROMPT, SMALL, LoopThread, from_one_buffer, scores

LONG = SamplingParams(max_tokens=400, ignore_eos=True, logprobs=0, seed=1)
ENDLESS = replace(LONG, max_tokens=8000)
NORM = "model.norm.weight"
DOOMED_TRAINER = """
import socket, sys, torch
from torch import distributed
from engine.transfer.group import TransferGroup
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = distributed.TCPStore(
    "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
)
print(port, flush=True)
group = TransferGroup(store, 0, 2, "gloo", 60)
group.wait(group.broadcast(torch.zeros(64)))
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [
        save_tiny(tmp_path_factory.mktemp("model"), seed=seed, max_position_embeddings=8192)
        for seed in (0, 1)
    ]


@pytest.fixture(scope="module")
def expected(folders):
    with (
        LLM(folders[0], device="cpu", **SMALL) as old,
        LLM(folders[1], device="cpu", **SMALL) as new,
    ):
        return scores(old), scores(new)


@pytest.fixture(scope="module")
def new(folders):
    return load_file(folders[1] / "model.safetensors")


@pytest.fixture(scope="module")
def started(folders):
    with LoopThread(
        folders[0], device="cpu", weight_update_timeout_s=3, num_gpu_blocks_override=1024
    ) as engine:
        yield engine


@pytest.fixture
def engine(started, folders, monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 50_000)
    started.version = started.controls.update_weights(folders[0])
    started.controls.resume_generation()
    return started


def running(engine, request_id=None, params=ENDLESS):
    seen = []
    result = engine.submit(PROMPT, params, request_id, seen)
    wait_until(lambda: seen)
    return result, seen


def announce(engine, *names, **more):
    info = {"names": names, "dtype_names": ["float32"] * len(names), "shapes": [[64]] * len(names)}
    return engine.controls.update_weights({"update_info": info | more})


def test_outputs_grow_to_what_llm_gives(engine, folders):
    result, seen = running(engine, "mine", replace(LONG, n=2, max_tokens=100))
    with LLM(folders[0], device="cpu", **SMALL) as llm:
        (whole,) = llm.generate(PROMPT, replace(LONG, n=2, max_tokens=100), use_tqdm=False)
    for ours, theirs in zip(result.result().outputs, whole.outputs, strict=True):
        assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
    assert [(each.request_id, each.finished) for each in (seen[0], seen[-1])] == [
        ("mine", False),
        ("mine", True),
    ]
    assert len(seen[0].outputs[0].token_ids) == len(seen[0].outputs[0].logprobs) < 100


def test_an_abort_ends_one_request_with_its_output_so_far(engine):
    (doomed, _), (other, seen) = running(engine, "doomed"), running(engine, "other")
    with pytest.raises(RequestError, match="no running request has"):
        engine.submit(PROMPT, LONG, "doomed").result()
    assert engine.run(engine.llm.abort(["doomed", "unknown"])) == 1
    cut = doomed.result().outputs[0]
    assert (cut.finish_reason, len(cut.logprobs)) == ("abort", len(cut.token_ids))
    wait_until(lambda: len(seen[-1].outputs[0].token_ids) > len(cut.token_ids))
    assert engine.controls.abort("other") == 1
    assert other.result().outputs[0].token_ids[: len(cut.token_ids)] == cut.token_ids != []


def test_an_abort_finds_a_request_that_is_still_being_read(engine):
    async def both():
        first = asyncio.ensure_future(anext(engine.llm.generate(PROMPT, LONG, "early")))
        await asyncio.sleep(0)
        return await engine.llm.abort("early"), await first

    count, result = engine.run(both())
    assert (count, result.finished, result.outputs[0].finish_reason) == (1, True, "abort")


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_running_requests_and_holds_new_ones(engine, new, mode, reason):
    first, _ = running(engine, params=ENDLESS if mode == "abort" else LONG)
    engine.run(engine.llm.pause_generation(mode=mode))
    assert first.result().outputs[0].finish_reason == reason
    held = engine.submit(PROMPT, replace(LONG, max_tokens=3))
    wait_until(lambda: engine.run(engine.llm.get_stats()).waiting == 1)
    version = engine.run(engine.llm.update_weights(new))
    assert (engine.run(engine.llm.is_paused()), held.done()) == (True, False)
    engine.run(engine.llm.resume_generation())
    assert set(first.result().outputs[0].token_versions) == {version - 1}
    assert held.result().outputs[0].token_versions == [version] * 3


@pytest.mark.parametrize("clear_cache", [True, False])
def test_a_kept_request_goes_on_and_each_token_has_its_version(
    engine, folders, new, expected, clear_cache
):
    kept, seen = running(engine, "kept")
    engine.controls.pause_generation(mode="keep", clear_cache=clear_cache)
    with GroupSender(engine.controls, backend="gloo") as sender:
        version = sender.send(new)
    engine.controls.resume_generation()
    wait_until(lambda: seen[-1].outputs[0].token_versions.count(version) > 20)
    engine.controls.abort("kept")
    output = kept.result().outputs[0]
    length = len(output.token_ids)
    old = output.token_versions.count(version - 1)
    assert 0 < old < length
    assert output.token_versions == [version - 1] * old + [version] * (length - old)

    ours = torch.tensor([next(iter(entry.values())).logprob for entry in output.logprobs])
    errors = []
    for folder in folders:
        logits = reference_logits(load_reference(folder), PROMPT + output.token_ids)
        exact = logits[len(PROMPT) - 1 : -1].log_softmax(-1)[range(length), output.token_ids]
        errors.append((ours - exact).abs())
    assert errors[0][:old].max() < 1e-4 < errors[0][old]
    assert (errors[1][old:].max() < 1e-4) == clear_cache  # Otherwise it kept its old keys.
    if not clear_cache:
        assert scores(engine) == expected[1]  # Nobody else finds them.


def test_an_unpaused_update_waits_for_running_requests(engine, new, expected):
    first, _ = running(engine, params=LONG)
    with GroupSender(engine.controls, backend="gloo") as sender:
        assert sender.send(from_one_buffer(new), "step 7") == engine.version + 1
        assert (scores(engine), engine.controls.get_weight_version()) == (expected[1], "step 7")
        assert sender.send({NORM: new[NORM]}) == engine.version + 2
    assert first.result().outputs[0].token_versions == [engine.version] * 400
    assert engine.controls.get_weight_version() == str(engine.version + 2)


def test_a_refused_bucket_ends_the_update_and_the_sender_can_try_again(engine, new, expected):
    with GroupSender(engine.controls, backend="gloo") as sender:
        with pytest.raises(RequestError, match="no use for nonsense"):
            sender.send({"nonsense": torch.ones(3)} | new)
        assert scores(engine) == expected[0]
        with pytest.raises(RequestError, match="no use for nonsense"):
            sender.send(new | {"nonsense": torch.ones(3)})
        with pytest.raises(IncompleteWeightsError, match="nonsense"):
            scores(engine)
        assert sender.send(new) == engine.version + 1
    assert scores(engine) == expected[1]


def test_a_sender_that_cannot_join_leaves_another_trainers_update_open(engine):
    engine.controls.start_weight_update()
    with pytest.raises(RequestError, match="on a GPU"):
        GroupSender(engine.controls, backend="nccl").send({})
    assert engine.controls.finish_weight_update() == engine.version + 1


@pytest.mark.parametrize("dies", ["in a bucket", "between buckets"])
def test_a_trainer_that_dies_leaves_no_mixed_model_serving(engine, folders, expected, dies):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", DOOMED_TRAINER], **pipes) as trainer:
        place = {"master_address": "127.0.0.1", "master_port": int(trainer.stdout.readline())}
        init_info = place | {"rank_offset": 1, "world_size": 2}
        engine.controls.init_weight_transfer_engine({"init_info": init_info})
        engine.controls.start_weight_update()
        announce(engine, NORM)
        held = engine.submit(PROMPT, LONG)
        trainer.kill()
    if dies == "in a bucket":
        with pytest.raises(RequestError, match="did not arrive"):
            announce(engine, "model.layers.0.input_layernorm.weight")
    cause = "did not arrive" if dies == "in a bucket" else "silent for 3 s"
    with pytest.raises(IncompleteWeightsError, match=f"{cause}.*all 1 weights.*{NORM}"):
        held.result()
    with pytest.raises(RequestError, match="no update is open"):
        engine.controls.finish_weight_update()
    engine.controls.update_weights(folders[1])
    assert scores(engine) == expected[1]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({}, "call init_weight_transfer_engine"),
        ({"ipc_handles": {}}, "need an engine on a GPU"),
        ({"ipc_handles_pickled": "gASV"}, "unknown field `ipc_handles_pickled`"),
        ({"packed": True}, "packed is vLLM's own"),
        ({"dtype_names": ["object"]}, "'object' is not one of"),
        ({"shapes": []}, "one of dtype_names and shapes each"),
        ({"shapes": [[2**40]]}, "over 1024 GiB"),
    ],
)
def test_a_wrong_bucket_is_refused_by_name_and_ends_its_update(engine, expected, more, message):
    engine.controls.shutdown_weight_transfer_engine()
    engine.controls.start_weight_update()
    with pytest.raises(RequestError, match=message):
        announce(engine, NORM, **more)
    with pytest.raises(RequestError, match="no update is open"):
        engine.controls.finish_weight_update()
    assert scores(engine) == expected[0]


def test_other_wrong_calls_are_refused_by_name(engine, folders):
    controls = engine.controls
    place = {"master_address": "127.0.0.1", "master_port": free_port(), "world_size": 2}
    for more, message in [({"rank_offset": 2}, "no room"), ({"backend": "nccl"}, "on a GPU")]:
        with pytest.raises(RequestError, match=message):
            controls.init_weight_transfer_engine({"init_info": place | {"rank_offset": 1} | more})
    with pytest.raises(RequestError, match="call start_weight_update"):
        announce(engine, NORM)
    with pytest.raises(RequestError, match="mode must be one of abort, wait, keep"):
        controls.pause_generation(mode="stop")
    with pytest.raises(RequestError, match="id is a string"):
        controls.abort(5)
    with pytest.raises(EngineError, match="belongs to the event loop"):
        asyncio.run(engine.llm.is_paused())
    with pytest.raises(StartupError, match="one rank"):
        AsyncLLM.from_engine_args(EngineConfig(model=folders[0], tensor_parallel_size=2))

    async def block():
        controls.is_paused()

    with pytest.raises(EngineError, match="would stop the event loop"):
        engine.run(block())


def test_the_manuals_example_runs(folders, capfd):
    page = (ROOT / "docs" / "training.md").read_text().replace(SMALL_MODEL, str(folders[0]))
    exec(re.search(r"```python\n(import asyncio.*?)```", page, re.S)[1], {})
    assert "abort [0, 0, 0, 0, 0" in capfd.readouterr().out

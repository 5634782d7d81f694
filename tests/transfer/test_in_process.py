"""`LLM.update_weights` with tensors that come one by one, and with values that are no numbers."""

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, EngineError, IncompleteWeightsError, RequestError
from engine.errors import StartupError
from engine.frontend.new_weights import read_new_weights
from engine.kernels.packed import FP8
from engine.models.checkpoint.matching import match
from engine.models.checkpoint.values import check_finite
from engine.models.formats.sources import Coded
from engine.protocol.transfers import Transfer
from engine.transfer import buckets, ipc
from engine.transfer.senders import describe
from tests.models.harness import load_decoder
from tests.tiny import save_tiny
from tests.transfer.harness import SMALL, from_one_buffer, scores

DOWN = "model.layers.1.mlp.down_proj.weight"
ON_CPU = SMALL | {"device": "cpu", "skip_tokenizer_init": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [save_tiny(tmp_path_factory.mktemp("m"), seed=s, tokenizer=False) for s in (0, 1)]


@pytest.fixture(scope="module")
def expected(folders):
    with LLM(folders[0], **ON_CPU) as old, LLM(folders[1], **ON_CPU) as new:
        return scores(old), scores(new)


@pytest.fixture
def llm(folders):
    with LLM(folders[0], **ON_CPU) as llm:
        yield llm


@pytest.fixture
def new(folders):
    return load_file(folders[1] / "model.safetensors")


@pytest.fixture
def _small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 1)


def failing(tensors, error):
    yield from list(tensors.items())[:-1]
    raise error


@pytest.mark.parametrize("bucket_bytes", [1, 2**30])
def test_a_generator_may_reuse_one_buffer(llm, new, expected, monkeypatch, bucket_bytes):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", bucket_bytes)
    assert llm.update_weights(from_one_buffer(new)) == 1
    assert scores(llm) == expected[1]


def test_what_goes_to_other_processes_is_copied_as_it_comes(new):
    read = read_new_weights(from_one_buffer(new))
    assert all(torch.equal(read[name], new[name]) for name in new)


@pytest.mark.parametrize("kind", [TypeError, ValueError, KeyboardInterrupt])
def test_a_generators_own_error_passes_through(llm, new, expected, kind):
    for update in (llm.update_weights, read_new_weights):
        with pytest.raises(kind) as caught:
            update(failing(new, error := kind("the trainer's")))
        assert caught.value is error
    assert (scores(llm), llm.get_stats().weights_version) == (expected[0], 0)


@pytest.mark.usefixtures("_small_buckets")
def test_half_an_update_serves_nobody_until_all_that_it_wrote_is_replaced(llm, new, expected):
    with pytest.raises(OSError, match="disk"):
        llm.update_weights(failing(new, OSError("disk")))
    with pytest.raises(IncompleteWeightsError, match=r"OSError\('disk'\).*in doubt, such as"):
        scores(llm)
    with pytest.raises(RequestError, match="this update lacks"):
        llm.update_weights({DOWN: new[DOWN]})
    with pytest.raises(IncompleteWeightsError):
        scores(llm)
    assert llm.update_weights(new) == 1
    assert scores(llm) == expected[1]


def test_nothing_runs_while_an_update_is_open(llm, expected):
    llm.start_weight_update()
    with pytest.raises(EngineError, match="an update is open"):
        scores(llm)
    llm.abort_weight_update()
    with pytest.raises(RequestError, match=r"no update is open .*gave it up"):
        llm.finish_weight_update()
    assert scores(llm) == expected[0]


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e300])
def test_a_value_that_is_no_number_is_refused_by_name(llm, new, expected, tmp_path, value):
    new[DOWN] = new[DOWN].double()
    new[DOWN][-1, -1] = value
    save_file(new, save_tiny(tmp_path, tokenizer=False) / "model.safetensors")
    for weights in (new, iter(new.items()), tmp_path):
        with pytest.raises(RequestError, match=f"{DOWN} holds a NaN"):
            llm.update_weights(weights)
    assert scores(llm) == expected[0]


def test_nans_are_found_among_codes_and_scales(folders):
    shard = load_decoder(folders[0]).shard
    every_byte = torch.arange(64 * 96).to(torch.uint8).view(64, 96)
    codes = every_byte.view(FP8).float().nan_to_num().to(FP8)
    one = torch.ones(1, 1)

    def check(codes, scales, **more):
        check_finite(shard, {DOWN: Coded("fp8", (64, 96), (64, 96), codes, scales, **more)})

    check(codes, one)
    check(codes, torch.full((1, 1), 254, dtype=torch.uint8))
    for arguments, more in [
        ((torch.full_like(every_byte, 0x7F).view(FP8), one), {}),
        ((torch.full_like(every_byte, 0xFF).view(FP8), one), {}),
        ((codes, one * torch.nan), {}),
        ((codes, torch.full((1, 1), 255, dtype=torch.uint8)), {}),
        ((codes, one), {"global_scale": torch.inf}),
    ]:
        with pytest.raises(StartupError, match="NaN"):
            check(*arguments, **more)


@pytest.mark.usefixtures("_small_buckets")
def test_a_tied_head_must_equal_an_embedding_of_another_bucket(tmp_path):
    pairs = [("model.embed_tokens.weight", torch.ones(301, 64))]
    with LLM(save_tiny(tmp_path, tokenizer=False, tie_word_embeddings=True), **ON_CPU) as llm:
        assert llm.update_weights(iter([*pairs, ("lm_head.weight", torch.ones(301, 64))])) == 1
        assert llm.update_weights(iter([("lm_head.weight", torch.zeros(301, 64))])) == 2
        with pytest.raises(RequestError, match=r"lm_head\.weight differs"):
            llm.update_weights(iter([*pairs, ("lm_head.weight", torch.zeros(301, 64))]))


@pytest.mark.usefixtures("_small_buckets")
def test_a_bucket_keeps_a_matrix_with_its_scales_and_its_siblings():
    attention = [f"l.0.attn.{m}_proj.{t}" for m in "qk" for t in ("weight", "weight_scale")]
    stacked = ["l.0.mlp.experts.down_proj", "l.0.mlp.experts.down_proj_scale_inv"]
    codes = torch.ones(1, 1).to(FP8)
    tensors = ((name, torch.ones(1) if "scale" in name else codes) for name in attention + stacked)
    assert [list(bucket) for bucket in buckets.in_buckets(tensors)] == [attention, stacked]


@pytest.mark.usefixtures("_small_buckets")
@pytest.mark.parametrize("step", [1, -1], ids=["scales first", "scales last"])
def test_codes_may_come_far_from_their_scales_as_in_a_file(folders, new, step):
    for name in [name for name in new if name.endswith("_proj.weight")]:
        scale = new[f"{name}_scale"] = new[name].abs().amax(dim=1, keepdim=True) / 448
        new[name] = (new[name] / scale).to(FP8)
    pairs = sorted(new.items(), key=lambda pair: (pair[1].dtype == FP8, pair[0]))[::step]
    with LLM(folders[0], quantization="fp8", **ON_CPU) as llm:
        llm.update_weights(iter(pairs))
        bucketed = scores(llm)
        llm.update_weights(new)
        assert bucketed == scores(llm)
    assert max(map(len, buckets.in_buckets(iter(pairs)))) <= 8


def test_matching_a_bucket_walks_over_no_other_weight(folders, new):
    class Unwalkable(dict):
        __iter__ = items = keys = values = None

    shard = load_decoder(folders[0]).shard
    shard.destinations = Unwalkable(shard.destinations)
    matched = match(shard, {DOWN: new[DOWN]}, shard.spec.quantization, complete=False)
    assert list(matched.sources) == [DOWN]


def test_tensors_of_any_type_have_places_of_their_own_in_a_buffer():
    bucket = {"a": torch.ones(3).to(FP8), "b": torch.tensor(2.0), "c": torch.rand(9, 11).double().T}
    sent = msgspec.json.decode(msgspec.json.encode(describe(bucket)))
    transfer = Transfer.read({"update_info": sent})
    buffer = torch.zeros(ipc.buffer_size(transfer), dtype=torch.uint8)
    for name, place in ipc.views(buffer, transfer).items():
        place.copy_(bucket[name])
    for name, place in ipc.views(buffer, transfer).items():
        assert (place.dtype, place.tolist()) == (bucket[name].dtype, bucket[name].tolist())
    with pytest.raises(RequestError, match="their buffer has 5"):
        ipc.views(buffer[:5], transfer)

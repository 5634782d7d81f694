"""Loading checkpoints in each layout, refusing bad ones, and updating in place."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from engine.errors import RequestError, StartupError
from engine.kernels.ops import Ops
from engine.models.checkpoint import weights
from engine.models.checkpoint.weights import update_weights
from engine.models.parallel import Group
from tests.models.harness import (
    TOLERANCE,
    decoder_logits,
    distance,
    edit_config,
    load_decoder,
    load_reference,
    reference_logits,
)
from tests.tiny import COMMON, FAMILIES, save_tiny

DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path / "model", tokenizer=False)


def logits_of(folder, **settings):
    return decoder_logits(load_decoder(folder, **settings))


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = change({name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
    return folder


def test_shards_load_and_a_lost_one_is_named(folder, tmp_path):
    load_reference(folder).save_pretrained(sharded := tmp_path / "sharded", max_shard_size="90KB")
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    (sharded / "consolidated.safetensors").write_text("a second copy, in another layout")
    assert torch.equal(logits_of(sharded), logits_of(folder))
    shards[1].unlink()
    with pytest.raises(StartupError, match=shards[1].name):
        load_decoder(sharded)


@pytest.mark.parametrize(("home", "other"), ["ab", "ba"])
def test_the_index_says_which_copy_of_a_tensor_is_current(folder, caplog, home, other):
    def save(places):
        places = {name: f"{shard}.safetensors" for name, shard in places.items()}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    expected, tensors = logits_of(folder), load_file(folder / "model.safetensors")
    norm = "model.norm.weight"
    save_file({DOWN: -tensors[DOWN], norm: tensors.pop(norm)}, folder / f"{other}.safetensors")
    save_file(tensors, folder / f"{home}.safetensors")
    (folder / "model.safetensors").unlink()
    places = dict.fromkeys(tensors, home) | {norm: other}
    save(places)
    assert torch.equal(logits_of(folder), expected)
    save(places | {"lm_head.weight": other})
    assert torch.equal(logits_of(folder), expected)
    assert "lm_head.weight, are not in the shard that the index names" in caplog.text
    save({name: shard for name, shard in places.items() if name != DOWN})
    with pytest.raises(StartupError, match=f"each hold {DOWN}"):
        load_decoder(folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_bin_shards_load(folder, zipped):
    expected, tensors = logits_of(folder), load_file(folder / "model.safetensors")
    files = {name: f"part-{number % 2}.bin" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        part = {name: tensors[name].clone() for name in files if files[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=zipped)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()
    assert torch.equal(logits_of(folder), expected)
    with pytest.raises(StartupError, match=r"no model\.safetensors"):
        load_decoder(folder, load_format="safetensors")


class NotATensor:
    pass


def test_a_bin_that_holds_other_objects_is_refused(folder):
    torch.save({DOWN: NotATensor()}, folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match=r"can't read .*pytorch_model\.bin as plain tensors"):
        load_decoder(folder, load_format="pt")


def test_a_cut_off_file_is_named(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        load_decoder(folder)


def test_tensors_larger_than_a_chunk_arrive_whole(tmp_path, monkeypatch):
    expected = logits_of(save_tiny(tmp_path, "gpt2", tokenizer=False))
    monkeypatch.setattr(weights, "CHUNK_ELEMENTS", 1250)
    assert torch.equal(logits_of(tmp_path), expected)


def test_gpt2_loads_without_its_prefix_and_with_its_old_masks(tmp_path):
    expected = logits_of(save_tiny(tmp_path, "gpt2", tokenizer=False))
    masks = {"h.0.attn.bias": torch.ones(4, 4).bool(), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    rewrite(tmp_path, lambda t: masks | {k.removeprefix("transformer."): t[k] for k in t})
    assert torch.equal(logits_of(tmp_path), expected)


def test_gemma3_with_a_vision_tower_runs_as_its_language_model(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=COMMON | FAMILIES["gemma3_text"],
        vision_config=vision | {"num_hidden_layers": 1},
        mm_tokens_per_image=4,
    )
    torch.manual_seed(0)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(tmp_path)
    decoder = load_decoder(tmp_path)
    assert distance(decoder_logits(decoder), reference_logits(model)) < TOLERANCE
    torch.nn.init.normal_(model.model.language_model.norm.weight.data)
    update_weights(decoder, model.state_dict())
    assert distance(decoder_logits(decoder), reference_logits(model)) < TOLERANCE


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({DOWN: None}, f"lacks {DOWN}"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.zeros(64)}, "no use for .*q_proj.bias"),
        ({DOWN: torch.zeros(1, 96)}, rf"{DOWN} has shape \(1, 96\), not \(64, 96\)"),
        ({DOWN: torch.zeros(64, 96, dtype=torch.float8_e4m3fn)}, f"{DOWN} is fp8, which"),
    ],
)
def test_a_weight_that_does_not_fit_stops_the_load_with_its_name(folder, change, named):
    with pytest.raises(StartupError, match=named):
        load_decoder(rewrite(folder, lambda tensors: tensors | change))


def test_a_tied_head_that_differs_from_the_embedding_is_refused(folder):
    with pytest.raises(StartupError, match=r"lm_head\.weight differs"):
        load_decoder(edit_config(folder, tie_word_embeddings=True))


def test_a_tied_head_of_an_unreadable_type_is_refused_and_activation_scales_go_unread(tmp_path):
    decoder = load_decoder(save_tiny(tmp_path, tokenizer=False, tie_word_embeddings=True))
    embedding = {"model.embed_tokens.weight": torch.ones(301, 64)}
    with pytest.raises(RequestError, match=r"lm_head\.weight is torch\.int8"):
        update_weights(decoder, embedding | {"lm_head.weight": torch.ones(301, 64).char()})
    update_weights(decoder, embedding | {"lm_head.input_scale": torch.ones(1)})
    assert decoder.head.weight.eq(1).all()


def test_dummy_weights_need_only_the_config_and_repeat(folder):
    (folder / "model.safetensors").unlink()
    first, second = (load_decoder(folder, load_format="dummy").shard.tensors for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert all(9e-4 < tensor.abs().max() <= 1e-3 for tensor in first)


@pytest.mark.parametrize("family", ["mixtral", "phimoe", "qwen3_moe", "qwen3_next", "nemotron_h"])
def test_dummy_weights_spread_tokens_over_all_experts(tmp_path, family):
    chosen = []

    def route(*arguments):
        weights, ids = Ops().route(*arguments)
        chosen.append(ids.flatten().bincount(minlength=8))
        return weights, ids

    save_tiny(tmp_path, family, tokenizer=False, num_local_experts=8, num_experts=8)
    decoder = load_decoder(tmp_path, ops=Ops(route=route), load_format="dummy")
    decoder_logits(decoder, list(range(100, 228)), decoded=0)
    assert len(chosen) == (3 if family == "qwen3_next" else 2)
    assert all(counts.min() > counts.sum() / 16 for counts in chosen)


def test_a_rank_holds_only_its_share(folder):
    def size(group):
        return sum(tensor.numel() for tensor in load_decoder(folder, group).shard.tensors)

    assert size(Group(1, 2)) < 0.52 * size(Group())


@pytest.mark.parametrize("family", FAMILIES)
def test_a_state_dict_from_transformers_updates_in_place(tmp_path, family):
    model = load_reference(save_tiny(tmp_path, family, tokenizer=False))
    decoder = load_decoder(tmp_path, load_format="dummy")
    addresses = [tensor.data_ptr() for tensor in decoder.shard.tensors]
    update_weights(decoder, model.state_dict(keep_vars=True))
    assert distance(decoder_logits(decoder), reference_logits(model)) < TOLERANCE
    assert [tensor.data_ptr() for tensor in decoder.shard.tensors] == addresses


def test_an_update_takes_a_folder_or_some_tensors(folder, tmp_path):
    decoder, other = load_decoder(folder), save_tiny(tmp_path / "other", seed=1, tokenizer=False)
    update_weights(decoder, other)
    assert torch.equal(decoder_logits(decoder), logits_of(other))
    change = {DOWN: torch.ones(64, 96, dtype=torch.bfloat16)}
    update_weights(decoder, change)
    assert torch.equal(decoder_logits(decoder), logits_of(rewrite(other, lambda t: t | change)))


def test_a_refused_update_changes_nothing(folder, tmp_path):
    decoder, good = load_decoder(folder), {"model.norm.weight": torch.zeros(64)}
    before = decoder_logits(decoder)
    partial = rewrite(
        save_tiny(tmp_path / "a", seed=1, tokenizer=False), lambda t: t | {DOWN: None}
    )
    for bad, named in [
        (good | {DOWN: torch.zeros(3)}, "shape"),
        (good | {"nonsense": torch.zeros(3)}, "nonsense"),
        (good | {DOWN: [1.0]}, "torch.Tensor"),
        (good | {DOWN: torch.empty(64, 96, device="meta")}, "its data"),
        (good | {DOWN: torch.eye(64, 96).to_sparse()}, "dense"),
        (good | {"language_model.model.norm.weight": torch.zeros(64)}, "twice"),
        ({}, "dict of named tensors"),
        (7, "dict of named tensors"),
        (partial, DOWN),
        (tmp_path / "absent", "absent"),
        (save_tiny(tmp_path / "b", seed=1, tokenizer=False, rms_norm_eps=0.1), "norm_eps"),
        (save_tiny(tmp_path / "c", tokenizer=False, num_key_value_heads=1), "in kv_heads;"),
    ]:
        with pytest.raises(RequestError, match=named):
            update_weights(decoder, bad)
    assert torch.equal(decoder_logits(decoder), before)


def test_weights_larger_than_the_free_memory_are_refused_before_any_is_read(folder, monkeypatch):
    memory = weights.psutil.virtual_memory()._replace(available=100_000)
    monkeypatch.setattr(weights.psutil, "virtual_memory", lambda: memory)
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="GiB is free; use a smaller model or dtype 'bfloat16'"):
        load_decoder(folder)

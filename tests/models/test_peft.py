"""Adapters' files as people save them, and the refusal of what we don't implement."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import LLM, LoRARequest, RequestError
from engine.models.checkpoint.peft import CONFIG_FILE, PICKLED_FILE, SAFE_FILE, read_adapter
from tests.adapters import error_of, load_adapted, save_adapter
from tests.hub import local_hub
from tests.models.harness import TOLERANCE
from tests.test_lora import LORA, run
from tests.tiny import save_tiny

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    return save_adapter(base, tmp_path_factory.mktemp("saved"), target_modules=["q_proj", "v_proj"])


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.fixture(scope="module")
def llm(base):
    with LLM(base, **LORA) as llm:
        yield llm


def digest(folder):
    return read_adapter("a", str(folder)).card.digest


def request(folder):
    return LoRARequest("a", 1, folder, load_inplace=True)


def edit_config(folder, **changes):
    path = folder / CONFIG_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / SAFE_FILE).items()}
    save_file(edit(tensors), folder / SAFE_FILE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.model.", ""),
        ("base_model.", "module._orig_mod.base_model."),
        (".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn."),
        (".weight", ".default.weight"),
    ],
)
def test_a_trainers_wrappers_are_left_out_of_names(saved, folder, old, new):
    edit_tensors(folder, lambda tensors: {k.replace(old, new): v for k, v in tensors.items()})
    assert digest(folder) == digest(saved)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_may_come_from_windows(saved, folder, encoding):
    path = folder / CONFIG_FILE
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert digest(folder) == digest(saved)


def test_a_pickled_file_is_read_and_its_code_never_runs(saved, folder):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / SAFE_FILE).unlink()
    torch.save(load_file(saved / SAFE_FILE), folder / PICKLED_FILE)
    assert digest(folder) == digest(saved)
    torch.save({"x": Code()}, folder / PICKLED_FILE)
    with pytest.raises(RequestError, match="as plain tensors"):
        digest(folder)
    assert not (folder / "ran").exists()


@pytest.mark.slow
def test_an_adapter_comes_from_the_hub_and_needs_no_torch(saved, tmp_path):
    program = (
        "import sys; from engine.models.checkpoint.peft import read_adapter\n"
        "print(read_adapter('a', 'someone/adapter').card.digest, 'torch' in sys.modules)"
    )
    with local_hub() as hub:
        hub.push("someone/adapter", saved)
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        printed = subprocess.check_output(
            [sys.executable, "-c", program], env=os.environ | variables
        )
    assert printed.decode().split() == [digest(saved), "False"]


def test_a_cache_that_holds_only_an_adapters_own_files_serves_it_offline(folder, tmp_path):
    (folder / "config.json").write_text("{}")
    fetch = "import huggingface_hub as h; h.snapshot_download('a/b', allow_patterns='adapter_*')"
    read = (
        "from engine.models.checkpoint.peft import read_adapter\n"
        "print(read_adapter('a', 'a/b').card.digest)"
    )
    with local_hub() as hub:
        hub.push("a/b", folder)
        env = os.environ | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache")}
        subprocess.run([sys.executable, "-c", fetch], env=env | {"HF_HUB_OFFLINE": "0"}, check=True)
        printed = subprocess.check_output(
            [sys.executable, "-c", read], env=env | {"HF_HUB_OFFLINE": "1"}, text=True
        )
    assert printed.strip() == digest(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"layers_to_transform": 1},
        {"layers_to_transform": [0], "layers_pattern": "layers"},
        {"exclude_modules": ["1.self_attn.v_proj"]},
        {"target_modules": r".*\.q_proj"},
        {"alpha_pattern": {"^model.layers.0.self_attn.q_proj": 32, "proj": 64, "q_proj": 0.5}},
        {"an_option_of_the_future": None},
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_edited_config_means_what_it_does_to_peft(llm, base, folder, changes):
    edit_config(folder, **changes)
    edit_tensors(folder, lambda tensors: {k: v.bfloat16() for k, v in tensors.items()})
    assert error_of(run(llm, request(folder)), load_adapted(base, folder)) < TOLERANCE


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "lora_only"),
        ("lora_bias", True),
        ("alora_invocation_tokens", [5]),
        ("trainable_token_indices", [0]),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("layer_replication", [[0, 2], [0, 2]]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("use_qalora", True),
        ("arrow_config", {}),
        ("peft_type", "IA3"),
        ("an_option_of_the_future", 0),
        ("r", "eight"),
    ],
)
def test_an_option_that_we_lack_is_refused_by_name(folder, key, value):
    edit_config(folder, **{key: value})
    with pytest.raises(RequestError, match=rf"adapter 'a': ({key} = |.*\$\.{key})"):
        digest(folder)


def pair(module, outputs=64, rank=8):
    down, up = torch.ones(rank, 64), torch.ones(outputs, rank)
    return {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({f"{QUERIES}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector is not supp"),
        ({"model.embed_tokens.lora_embedding_A": torch.ones(8, 301)}, "lora_embedding_A is not"),
        ({f"{QUERIES}.lora_A.other.weight": torch.ones(8, 64)}, "given twice"),
        ({"model.layers.0.mlp.up_proj.lora_A.weight": torch.ones(8, 64)}, "up_proj has no lora_B"),
        ({f"{QUERIES}.lora_A.weight": torch.ones(8, 64).int()}, "matrix of floats"),
        ({f"{QUERIES}.lora_B.weight": torch.full((64, 8), torch.nan)}, "q_proj holds a NaN"),
        (pair("lm_head", 301), "lm_head can't be adapted"),
        (pair("model.layers.2.self_attn.q_proj"), "layers.2.self_attn.q_proj can't be adapted"),
        (pair(QUERIES, 128), r"is \(128, 64\) and the model's \(64, 64\)"),
        (pair(QUERIES, rank=4), "gives .*q_proj rank 8"),
        (pair("model.layers.0.self_attn.o_proj", rank=25), "rank is 25, and max_lora_rank is 24"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(llm, folder, more, message):
    edit_config(folder, target_modules=None, rank_pattern={"o_proj": 25})
    edit_tensors(folder, lambda tensors: tensors | more)
    with pytest.raises(RequestError, match=message):
        llm.add_lora(request(folder))


def test_an_adapter_of_routed_experts_is_refused_with_what_to_do(tmp_path):
    base = save_tiny(tmp_path / "base", "qwen3_moe")
    stacked = save_adapter(base, tmp_path / "stacked", target_modules="all-linear")
    single = pair("model.layers.1.mlp.experts.0.up_proj")  # As PEFT saved them before it stacked.
    advised = save_adapter(base, tmp_path / "advised", target_modules=["q_proj", "o_proj"])
    with LLM(base, **LORA) as llm:
        for each in (request(stacked), LoRARequest("a", 1, peft_config={}, lora_tensors=single)):
            with pytest.raises(RequestError, match=r"merge_and_unload .* only attention's"):
                llm.add_lora(each)
        assert llm.add_lora(request(advised))


@pytest.mark.parametrize("name", [CONFIG_FILE, SAFE_FILE])
def test_a_cut_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(RequestError, match=name):
        digest(folder)
    (folder / name).unlink()
    with pytest.raises(RequestError, match=f"has no {name}"):
        digest(folder)

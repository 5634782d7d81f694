"""`quire doctor MODEL`: its estimate against measured pools, and what it tells a user."""

import json
import re
from pathlib import Path

import pytest

import benchmarks
from benchmarks.shapes import SHAPES, save_shape
from cluster.cli import main
from engine import LLM, EngineConfig
from engine.frontend.model_info import ModelInfo
from engine.models.checkpoint import source
from engine.runtime.cache import block_bytes
from engine.runtime.estimate import estimate
from tests.tiny import save_tiny

H100_BYTES = 81559 << 20
RESULTS = Path(benchmarks.__file__).with_name("results.jsonl").read_text().splitlines()
STARTS = [
    row
    for row in map(json.loads, RESULTS)
    if (row.get("workload"), row.get("engine")) == ("startup", "quire")
    and "H100" in row["card"]
    and row["shape"] in SHAPES
]


@pytest.fixture
def doctor(capsys):
    def run(model, flags):
        with pytest.raises(SystemExit) as ending:
            main(["doctor", str(model), *flags.split()])
        return ending.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def on_cards(doctor, tmp_path):
    def run(shape, flags):
        return doctor(save_shape(shape, tmp_path), f"--skip-tokenizer-init --card-gib {flags}")

    return run


def pool_of(output):
    return int(re.search(r"memory .* about ([\d,]+) tokens", output)[1].replace(",", ""))


@pytest.mark.parametrize("row", STARTS, ids=lambda row: row["shape"])
def test_the_estimate_is_within_a_gib_of_the_pool_that_an_h100_had(tmp_path, row):
    folder = save_shape(row["shape"], tmp_path)
    config = EngineConfig(model=folder, skip_tokenizer_init=True, **row["settings"])
    setup = ModelInfo.load(config, "cuda").setup
    found = estimate(setup, room=int(H100_BYTES * config.gpu_memory_utilization))
    excess_blocks = found.blocks - row["pool_tokens"] // config.block_size
    assert abs(excess_blocks) * block_bytes(setup) < 1 << 30


def test_the_cpus_pool_is_the_one_that_the_engine_makes(doctor, tmp_path):
    code, output = doctor(save_tiny(tmp_path), "--device cpu")
    with LLM(tmp_path, device="cpu") as llm:
        assert (code, pool_of(output)) == (0, llm.get_stats().pages * 16)
    assert "that is for the CPU; --card-gib" in output


def test_it_lists_the_counts_of_cards_that_load_it_until_the_whole_context_fits(on_cards):
    code, output = on_cards("70b-int4", "24")
    assert code == 1
    assert re.search(r"^FAIL +memory +a rank's weights take 36\.8 of 22\.1 GiB", output, re.M)
    counts = re.findall(r"^note +(\d+) cards? .* room for a (whole )?sequence", output, re.M)
    assert counts == [("4", ""), ("8", "whole ")]
    assert on_cards("70b-int4", "24 -tp 4")[0] == 0


def test_the_length_that_it_advises_passes_and_a_longer_one_fails(on_cards):
    code, output = on_cards("8b", "24")
    advised = int(re.search(r"--max-model-len below ([\d,]+)", output)[1].replace(",", ""))
    assert code == 0
    assert on_cards("8b", f"24 --max-model-len {advised}")[0] == 0
    assert on_cards("8b", f"24 --max-model-len {2 * advised}")[0] == 1


@pytest.mark.parametrize(
    ("flags", "least", "most"),
    [
        ("--kv-cache-dtype fp8", 1.99, 2.01),
        ("--quantization fp8", 1.1, 1.15),
        ("--dtype float32", 0.3, 0.4),
        ("--gpu-memory-utilization 0.5", 0.35, 0.4),
        ("-tp 2", 2.2, 2.3),
        ("--enforce-eager", 1.005, 1.02),
        ("--enable-lora --max-loras 32 --max-lora-rank 64", 0.79, 0.82),  # 10 GiB of seats.
        ("--max-num-seqs 16", 1.02, 1.04),
        ("--num-gpu-blocks-override 2700", 0.09, 0.11),
    ],
)
def test_the_engines_settings_change_the_pool(on_cards, flags, least, most):
    usual = pool_of(on_cards("8b", "80")[1])
    assert least < pool_of(on_cards("8b", f"80 {flags}")[1]) / usual < most


def test_whole_experts_allow_a_count_of_cards_that_their_width_does_not(on_cards):
    odd_width = '48 --hf-overrides {"moe_intermediate_size":767}'
    assert "no number of them" in on_cards("qwen3-30b-a3b", odd_width)[1]
    assert "2 cards" in on_cards("qwen3-30b-a3b", f"{odd_width} --enable-expert-parallel")[1]


@pytest.mark.parametrize("flags", ["1", "24 --num-gpu-blocks-override 10000000"])
def test_it_says_when_no_count_of_cards_will_do(on_cards, flags):
    code, output = on_cards("8b", flags)
    assert code == 1
    assert "no number of them up to 64 loads it" in output


def test_a_config_alone_gets_its_estimate_and_the_missing_tokenizer_is_named(doctor, tmp_path):
    code, output = doctor(save_shape("8b", tmp_path), "--card-gib 80")
    assert code == 1
    assert re.findall("^FAIL +(tokenizer|model|memory)", output, re.M) == ["tokenizer"]
    assert pool_of(output) > 400_000


def test_an_embedding_model_has_no_weights_fetched(doctor, tmp_path, monkeypatch):
    save_tiny(tmp_path, tie_word_embeddings=False)
    asked = []

    def fetch(model, revision, files):
        asked.extend(files)
        return tmp_path

    monkeypatch.setattr(source, "_fetch", fetch)
    assert doctor(tmp_path, "--runner pooling --card-gib 80")[0] == 0
    assert "config.json" in asked
    assert not {*asked} & {*source.WEIGHT_FILES.values()}

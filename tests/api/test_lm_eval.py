"""lm-eval through the server, against its own `hf` back end on the same model."""

import json
import sys
from importlib.util import find_spec

import pytest

from tests.api.test_docs import examples, run_shell
from tests.servers import EngineThread

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not find_spec("lm_eval"), reason="needs lm-eval[api] and accelerate"),
]

# Model-written.
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi", "Norway": "Oslo",
    "Iceland": "Reykjavík", "Mongolia": "Ulaanbaatar", "Bhutan": "Thimphu", "Togo": "Lomé",
    "Palau": "Ngerulmud", "Moldova": "Chișinău", "Suriname": "Paramaribo",
}  # fmt: skip
TEXTS = [
    "The river rose in the night, and by morning the lower field was a lake.",
    "Knead the dough for ten minutes, then leave it somewhere warm.\n\nBake at 220 °C.",
    " ".join(f"The capital of {country} is {city}." for country, city in CAPITALS.items()),
]


def write_task(folder, name, rows, **settings):
    (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"data_files": {"test": str(folder / f"{name}.jsonl")}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))


def evaluate(command, folder, name):
    command = command.strip().replace("lm_eval", f"{sys.executable} -m lm_eval", 1)
    options = f"--include_path {folder} --output_path {folder / name} --log_samples"
    run_shell(
        f"{command} {options}", HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=str(folder / "cache")
    )
    results = json.loads(next((folder / name).rglob("results*.json")).read_text())["results"]
    figures = {
        key: value
        for task in results.values()
        for key, value in task.items()
        if key.endswith(",none") and "stderr" not in key
    }
    samples = next((folder / name).rglob("samples_capitals*")).read_text().splitlines()
    answers = [answer for row in samples for answer in json.loads(row)["filtered_resps"]]
    return figures, [float(value) for value, _ in answers], [greedy for _, greedy in answers]


def test_local_completions_gives_what_the_hf_back_end_gives(real_model, tmp_path):
    cities = list(CAPITALS.values()) * 2
    questions = [
        {"country": country, "cities": cities[at : at + 4]} for at, country in enumerate(CAPITALS)
    ]
    write_task(
        tmp_path,
        "capitals",
        questions,
        output_type="multiple_choice",
        doc_to_text="Question: What is the capital of {{country}}?\nAnswer:",
        doc_to_choice="cities",
        doc_to_target=0,
    )
    prose = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    write_task(tmp_path, "prose", [{"text": text} for text in TEXTS], **prose)

    with EngineThread(real_model, served_model_name=None) as thread, thread.serve() as server:
        command = examples("scores.md", server.url, real_model)[-1][1]
        ours = evaluate(command.replace("hellaswag", "capitals,prose"), tmp_path, "ours")
    plain = f"lm_eval --model hf --device cpu --model_args pretrained={real_model},dtype=float32"
    theirs = evaluate(f"{plain} --tasks capitals,prose", tmp_path, "theirs")
    print(ours[0], theirs[0], max(abs(a - b) for a, b in zip(ours[1], theirs[1], strict=True)))
    assert {"acc,none", "word_perplexity,none"} <= ours[0].keys()
    assert ours[0] == pytest.approx(theirs[0], rel=1e-4)
    assert ours[1] == pytest.approx(theirs[1], abs=1e-3)
    assert ours[2] == theirs[2]

"""The offline benchmark records its figures, and the docs show what is recorded."""

import subprocess
import sys

from benchmarks import agents, report
from benchmarks.results import read_results
from tests.tiny import save_tiny


def test_any_config_is_a_shape_and_a_new_figure_replaces_the_old(tmp_path):
    config = save_tiny(tmp_path / "own", "mixtral", tokenizer=False) / "config.json"
    results = tmp_path / "results.jsonl"
    command = [sys.executable, "-m", "benchmarks.offline", config, "--results", results]
    for more in (["startup", "single", "--runs", "1"], ["single", "--runs", "2"]):
        subprocess.run([*command, *more, "--set", "device=cpu"], check=True, cwd=report.ROOT)
    single, startup = read_results(results)
    assert (single["shape"], single["tokens"], len(single["runs"])) == ("own", 256, 2)
    assert (startup["workload"], startup["max_num_seqs"]) == ("startup", 256)


def test_agents_find_each_turn_before_only_with_the_host_tier(tmp_path, monkeypatch):
    config = save_tiny(tmp_path / "own", tokenizer=False) / "config.json"
    results = tmp_path / "results.jsonl"
    small = {"READ": 31, "ANSWER": 2, "TURNS": 2, "HELD": {"num_gpu_blocks_override": 8}}
    for name, value in small.items():
        monkeypatch.setattr(agents, name, value)
    command = ["agents", str(config), "--results", str(results), "--set", "device=cpu"]
    for more in ([], ["--set", "kv_offloading_size=0.01"]):
        monkeypatch.setattr(sys, "argv", command + more)
        agents.main()
    cached = {len(each["settings"]): each["cached_tokens"] for each in read_results(results)}
    assert cached == {1: 0, 2: 16 * 32}


def test_the_docs_tables_are_those_of_the_results_file():
    figures = report.Figures(read_results())
    for page in report.PAGES:
        text = page.read_text()
        assert "<!-- end -->" in text
        assert report.filled(text, figures) == text

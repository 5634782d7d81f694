"""The offline benchmark records its figures, and the docs show what is recorded."""

import subprocess
import sys

from benchmarks import report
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


def test_the_docs_tables_are_those_of_the_results_file():
    figures = report.Figures(read_results())
    for page in report.PAGES:
        text = page.read_text()
        assert "<!-- end -->" in text
        assert report.filled(text, figures) == text

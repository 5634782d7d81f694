"""Writes the manual's table and plot, and the README's headlines, from the results file.

A table stands between `<!-- NAME -->` and `<!-- end -->` in its page.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.results import Result, read_results
from benchmarks.workloads import NAMES

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
PICTURE = ROOT / "docs" / "performance.png"
CARD = "H100"
ENGINES = {"quire": "Quire", "vllm": "vLLM"}
FIRST_SHAPES = ("8b", "8b-int4", "1b")  # The others follow by name.
WORKLOADS = (*NAMES, "agents", "startup")
COLUMNS = ("single", "few", "some", "short", "rag", "startup")  # Timed at most shapes.
HEADLINES = {
    "single": "One request",
    "short": "1,024 short requests",
    "mixed": "512 requests of mixed lengths",
    "rag": "24 prompts of 8,000 tokens",
    "long": "2 prompts of 30,000 tokens",
    "fanout": "32 samples each of 8 prompts",
    "choices": "Multiple-choice scoring",
    "startup": "Start to first token",
}

Row = dict[str, Result]  # By workload.


class Figures:
    """One card's results. A setup is a shape with its settings, such as "8b, dtype=half"."""

    def __init__(self, results: Iterable[Result]) -> None:
        self.rows: dict[tuple[str, str], Row] = defaultdict(dict)  # By setup and engine.
        for result in sorted(results, key=_place):
            if CARD in result["card"]:
                self.rows[_setup(result), result["engine"]][result["workload"]] = result

    def ratios(self) -> dict[str, dict[str, float]]:
        """Quire's speed over vLLM's, by setup and workload, wherever both were timed."""
        ratios: dict[str, dict[str, float]] = defaultdict(dict)
        for (setup, engine), ours in self.rows.items():
            theirs = self.rows.get((setup, "vllm"), {}) if engine == "quire" else {}
            for name in ours.keys() & theirs.keys():
                ratios[setup][name] = theirs[name]["seconds"] / ours[name]["seconds"]
        return ratios


def filled(page: str, figures: Figures) -> str:
    tables = {"headlines": _headlines(figures), "results": _results(figures)}
    marked = re.compile(r"<!-- (.+?) -->\n.*?<!-- end -->", re.DOTALL)
    return marked.sub(lambda found: f"<!-- {found[1]} -->\n{tables[found[1]]}<!-- end -->", page)


def draw(figures: Figures, path: Path) -> None:
    """A panel of bars for each setup."""
    from matplotlib.figure import Figure

    by_setup = figures.ratios()
    names = [name for name in WORKLOADS if any(name in each for each in by_setup.values())]
    picture = Figure(figsize=(1.7 * len(by_setup) + 1, 4.6), layout="constrained")
    (panels,) = picture.subplots(ncols=len(by_setup), sharex=True, sharey=True, squeeze=False)
    for axes, (setup, ratios) in zip(panels, by_setup.items(), strict=True):
        bars = axes.barh([names.index(name) for name in ratios], list(ratios.values()))
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=9)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(setup.replace(", ", ",\n"), fontsize=10, loc="left")
        axes.margins(x=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    picture.supxlabel("vLLM's time over Quire's: Quire is faster to the right of the line")
    picture.savefig(path, dpi=100)


def _headlines(figures: Figures) -> str:
    rows = [
        [label, *(_seconds(figures.rows["8b", engine][name]) for engine in ENGINES)]
        for name, label in HEADLINES.items()
    ]
    return _table(["seconds", *ENGINES.values()], rows)


def _results(figures: Figures) -> str:
    header = ["shape and settings", "engine", *(f"`{name}`" for name in COLUMNS)]
    rows = [
        [f"`{setup}`", ENGINES[engine], *_cells(row)]
        for (setup, engine), row in figures.rows.items()
    ]
    return _table([*header, "other workloads", "pool, tokens (sequences)"], rows)


def _cells(row: Row) -> list[str]:
    columns = [_seconds(row[name]) if name in row else "" for name in COLUMNS]
    others = [name for name in WORKLOADS if name in row and name not in COLUMNS]
    start = row.get("startup")
    return [
        *columns,
        ", ".join(f"`{name}` {_seconds(row[name])}" for name in others),
        f"{start['pool_tokens']:,} ({start['max_num_seqs']:,})" if start else "",
    ]


def _place(result: Result) -> tuple[int, str, int, str, str]:
    shape = result["shape"]
    group = FIRST_SHAPES.index(shape) if shape in FIRST_SHAPES else len(FIRST_SHAPES)
    return group, shape, len(result["settings"]), _setup(result), result["engine"]


def _setup(result: Result) -> str:
    settings = [f"{name}={value}" for name, value in result["settings"].items()]
    return ", ".join([result["shape"], *settings])


def _seconds(result: Result) -> str:
    is_one_run = len(result.get("runs", ())) < 2
    return _rounded(result["seconds"]) + ("†" if is_one_run else "")


def _rounded(seconds: float) -> str:
    return f"{seconds:#.3g}".rstrip(".")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n" + "\n".join(lines) + "\n\n"


def main() -> None:
    figures = Figures(read_results())
    for page in PAGES:
        page.write_text(filled(page.read_text(), figures))
    draw(figures, PICTURE)


if __name__ == "__main__":
    main()

"""Writes the docs' tables and plot from the results file. Run it after `benchmarks.offline`.

A table stands between `<!-- NAME -->` and `<!-- end -->` in its page.
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.floor import least_seconds
from benchmarks.results import Result, read_results
from benchmarks.shapes import Shape
from benchmarks.workloads import NAMES

ROOT = Path(__file__).parents[1]
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")
PICTURE = ROOT / "docs" / "performance.png"
CARD = "H100"
COMPARED = ("8b", "1b")
QUANTIZED = ("8b, quantization=fp8", "8b-int4", "qwen3-30b-a3b-fp8")
QUANTIZED_WORKLOADS = ("single", "few", "some", "short", "rag")
HYBRID = (
    "qwen3.5-35b-a3b-fp8",
    "qwen3.5-35b-a3b-fp8, deterministic=True",
    "qwen3.5-27b",
    "nemotron-3-nano",
    "qwen4-cut-fp8",
)
HYBRID_WORKLOADS = (*QUANTIZED_WORKLOADS, "fanout", "choices", "questions")
RECENT = ("gpt-oss-20b", "gpt-oss-120b", "gemma4-26b-a4b", "deepseek-v2-lite", "phi3-small")
WORKLOADS = (*(name for name in NAMES if name != "questions"), "startup")
CLOSE = 0.05  # Nearer than this, the spread of the runs matters.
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


class Figures:
    """One card's results. A subject is a shape with its settings, such as "8b, dtype=half"."""

    def __init__(self, results: Iterable[Result]) -> None:
        self._results = {
            (_subject(result), result["engine"], result["workload"]): result
            for result in results
            if CARD in result["card"]
        }
        self.subjects = list(dict.fromkeys(subject for subject, _, _ in self._results))

    def get(self, subject: str, engine: str, workload: str) -> Result | None:
        return self._results.get((subject, engine, workload))

    def seconds(self, subject: str, engine: str, workload: str) -> str:
        if (result := self.get(subject, engine, workload)) is None:
            return ""
        is_once = len(result.get("runs", ())) < 2
        return _rounded(result["seconds"]) + ("†" if is_once else "")

    def ratio(self, subject: str, workload: str) -> float | None:
        """Quire's speed over vLLM's."""
        ours, theirs = (self.get(subject, engine, workload) for engine in ("quire", "vllm"))
        return theirs["seconds"] / ours["seconds"] if ours and theirs else None


def tables(figures: Figures) -> dict[str, str]:
    return {
        "headlines": _headlines(figures),
        "beside vLLM": _beside_vllm(figures),
        "spread": _spread(figures),
        "quantized": _by_engine(figures, QUANTIZED, QUANTIZED_WORKLOADS),
        "hybrid": _by_engine(figures, HYBRID, HYBRID_WORKLOADS),
        "beside the floor": _beside_the_floor(figures),
        "host tier": _host_tier(figures),
        "defaults": _defaults(figures),
        "other shapes": _other_shapes(figures),
    }


def filled(page: str, figures: Figures) -> str:
    by_name = tables(figures)
    marked = re.compile(r"<!-- (.+?) -->\n.*?<!-- end -->", re.DOTALL)
    return marked.sub(lambda found: f"<!-- {found[1]} -->\n{by_name[found[1]]}<!-- end -->", page)


def draw(figures: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(7, 5.5), layout="constrained")
    axes = picture.subplots()
    for shape, offset in zip(COMPARED, (-0.2, 0.2), strict=True):
        ratios = {
            place + offset: ratio
            for place, workload in enumerate(WORKLOADS)
            if (ratio := figures.ratio(shape, workload))
        }
        bars = axes.barh(list(ratios), list(ratios.values()), height=0.38, label=shape.upper())
        axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(WORKLOADS)), WORKLOADS)
    axes.set_xlabel("Quire's speed over vLLM's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    picture.savefig(path, dpi=110)


def _headlines(figures: Figures) -> str:
    rows = [
        [label, *(figures.seconds("8b", engine, name).rstrip("†") for engine in ("quire", "vllm"))]
        for name, label in HEADLINES.items()
    ]
    return _table(["seconds", "Quire", "vLLM"], rows)


def _beside_vllm(figures: Figures) -> str:
    header = ["seconds"]
    rows = [[f"`{workload}`"] for workload in WORKLOADS]
    for shape in COMPARED:
        header += [f"{shape.upper()}: Quire", "vLLM", "ratio"]
        for row, workload in zip(rows, WORKLOADS, strict=True):
            row += [figures.seconds(shape, engine, workload) for engine in ("quire", "vllm")]
            row.append(f"{ratio:.2f}" if (ratio := figures.ratio(shape, workload)) else "")
    return _table(header, rows)


def _spread(figures: Figures) -> str:
    rows = []
    for shape in (*COMPARED, *QUANTIZED, *HYBRID):
        for workload in NAMES:
            results = [figures.get(shape, engine, workload) for engine in ("quire", "vllm")]
            if (ratio := figures.ratio(shape, workload)) and abs(ratio - 1) < CLOSE:
                runs = [", ".join(map(_rounded, each["runs"])) for each in results if each]
                rows.append([f"`{workload}` at `{shape}`", *runs])
    return _table(["seconds of each run", "Quire", "vLLM"], rows)


def _by_engine(figures: Figures, subjects: Sequence[str], workloads: Sequence[str]) -> str:
    return _seconds_table(workloads, _engine_rows(figures, subjects, workloads))


def _beside_the_floor(figures: Figures) -> str:
    rows = []
    for subject in RECENT:
        floors = least_seconds(Shape.find(subject))
        cells = [f"{floors[name]:.2f}" if name in floors else "" for name in QUANTIZED_WORKLOADS]
        rows += _engine_rows(figures, [subject], QUANTIZED_WORKLOADS)
        rows.append([f"`{subject}`", "reading alone", *cells])
    return _seconds_table(QUANTIZED_WORKLOADS, rows)


def _engine_rows(
    figures: Figures, subjects: Sequence[str], workloads: Sequence[str]
) -> list[list[str]]:
    return [
        [f"`{subject}`", name]
        + [figures.seconds(subject, name.lower(), workload) for workload in workloads]
        for subject in subjects
        for name in ("Quire", "vLLM")
        if figures.get(subject, name.lower(), "single")
    ]


def _seconds_table(workloads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return _table(["seconds", "engine", *(f"`{name}`" for name in workloads)], rows)


def _host_tier(figures: Figures) -> str:
    rows = []
    for subject in figures.subjects:
        for name in ("Quire", "vLLM"):
            if result := figures.get(subject, name.lower(), "agents"):
                seconds = [_rounded(result["seconds"]), _rounded(result["turns"][-1])]
                cached = result["cached_tokens"] / result["prompt_tokens"]
                rows.append([f"`{subject}`", name, *seconds, f"{cached:.0%}"])
    return _table(["`agents`", "engine", "seconds", "the last turn", "prompts cached"], rows)


def _defaults(figures: Figures) -> str:
    rows = [
        [f"`{subject}`", name, f"{result['max_num_seqs']:,}", f"{result['pool_tokens']:,}"]
        for subject in figures.subjects
        for name in ("Quire", "vLLM")
        if (result := figures.get(subject, name.lower(), "startup"))
    ]
    return _table(["shape", "engine", "`max_num_seqs`", "KV pool, tokens"], rows)


def _other_shapes(figures: Figures) -> str:
    shown = (*COMPARED, *QUANTIZED, *HYBRID, *RECENT)
    subjects = [subject for subject in figures.subjects if subject not in shown]
    subjects = [s for s in subjects if any(figures.get(s, "quire", name) for name in NAMES)]
    names = [name for name in NAMES if any(figures.get(each, "quire", name) for each in subjects)]
    rows = [
        [f"`{subject}`", *(figures.seconds(subject, "quire", name) for name in names)]
        for subject in subjects
    ]
    return _table(["Quire, seconds", *(f"`{name}`" for name in names)], rows)


def _subject(result: Result) -> str:
    settings = [f"{name}={value}" for name, value in result["settings"].items()]
    return ", ".join([result["shape"], *settings])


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

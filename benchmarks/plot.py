"""Draws Quire's speed over vLLM's from the JSON lines of `benchmarks.offline`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.workloads import NAMES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="lines for both engines, at 8b and 1b")
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    rows = map(json.loads, options.results.read_text().splitlines())
    seconds = {(row["engine"], row["shape"], row["workload"]): row["seconds"] for row in rows}
    workloads = [*NAMES, "startup"]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for shape, offset in (("8b", -0.2), ("1b", 0.2)):
        ratios = [
            seconds["vllm", shape, name] / seconds["quire", shape, name] for name in workloads
        ]
        places = [index + offset for index in range(len(workloads))]
        axes.bar_label(axes.barh(places, ratios, 0.38, label=shape.upper()), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_xlabel("Quire's speed over vLLM's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()

"""The file of offline figures: a JSON line for each card, engine, shape, settings and workload."""

import json
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results.jsonl")
IDENTITY = ("card", "shape", "settings", "workload", "engine")

Result = dict[str, Any]


def read_results(path: Path = RESULTS) -> list[Result]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def record(result: Result, path: Path = RESULTS) -> None:
    """A new figure takes the place of the old one."""
    earlier = read_results(path) if path.exists() else []
    by_identity = {_identity(each): each for each in [*earlier, result]}
    path.write_text("".join(json.dumps(by_identity[key]) + "\n" for key in sorted(by_identity)))


def _identity(result: Result) -> str:
    return json.dumps([result[name] for name in IDENTITY], sort_keys=True)

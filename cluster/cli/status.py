"""`quire status`: a line for each replica."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from cluster.client.client import connect


def run(options: dict[str, Any]) -> None:
    with connect(options["address"]) as client:
        models = client.status()
    columns = ["model", "replica", "state", "running", "waiting", "KV use", "load", "weights"]
    table = Table(*columns, box=None, pad_edge=False)
    for model, replicas in models.items():
        if not replicas:
            table.add_row(Text(model), "-", "no replicas")
        for name, report in replicas.items():
            state = "ready" if report["ready"] else "not ready"
            state = "lacks weights" if report.get("weights_owed") else state
            figures = "{running} {waiting} {kv_use:.0%} {load:.2f} {weights_version}"
            table.add_row(Text(model), name, state, *figures.format(**report).split())
    Console(width=1000).print(table if models else "No model is deployed.")

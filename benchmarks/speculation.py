"""What a step with drafts costs beside a plain one, and what a drafter costs that never helps.

The weights are random, so their guesses say nothing of a gain: see `benchmarks.acceptance`.
Under greedy sampling none holds. At a temperature the noise decides, and nearly all do.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.offline import measure
from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.subjects import Quire, setting
from benchmarks.workloads import NAMES, Batch

EAGLE_VOCABULARY = 32000
RUNS = 3


def drafter_for(shape: Shape) -> dict[str, Any]:
    """A Llama gets an EAGLE-3 head of the published size, and any other its own MTP head."""
    if shape.config["model_type"] != "llama":
        return {"method": "mtp"}
    head = shape.config | {"num_hidden_layers": 1, "draft_vocab_size": EAGLE_VOCABULARY}
    head["eagle_aux_hidden_state_layer_ids"] = [0] * 3 if shape.name == "tiny" else None
    folder = Shape("head", head).save(Path(tempfile.gettempdir(), "quire-heads", shape.name))
    return {"method": "eagle3", "model": str(folder)}


def fixed_length(length: int) -> dict[str, Any]:
    always = [[1, 1024, length]]
    return {"num_speculative_tokens": length, "num_speculative_tokens_per_batch_size": always}


def step_ms(subject: Quire, batch: Batch) -> float:
    """Of the steps after the prompts'."""

    def run(requests: Batch) -> tuple[float, int]:
        subject.llm.reset_prefix_cache()
        before = subject.llm.get_stats().steps
        seconds, _ = subject.run(requests)
        return seconds, subject.llm.get_stats().steps - before

    first_s, first_steps = run([(prompt, own | {"max_tokens": 1}) for prompt, own in batch])
    seconds, steps = run(batch)
    return round(1e3 * (seconds - first_s) / (steps - first_steps), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="NAME=VALUE")
    parser.add_argument("--tokens", type=int, default=96, help="of the one request")
    parser.add_argument("--workloads", nargs="*", default=[], choices=NAMES, help="to time as well")
    options = parser.parse_args()
    drafter = drafter_for(options.shape)
    configs = {"plain": None, "three drafts": drafter | fixed_length(3), "measured": drafter}
    for name, config in configs.items():
        subject = Quire(options.shape, speculative_config=config, **dict(options.set))
        figures = {}
        for temperature in (0, 1):
            batch = [
                (
                    subject.workloads.prompt(128),
                    {"temperature": temperature, "max_tokens": options.tokens},
                )
            ]
            times = [step_ms(subject, batch) for _ in range(RUNS)]
            figures[f"ms a step at temperature {temperature}"] = statistics.median(times)
        for workload in options.workloads if name != "three drafts" else ():
            figures[workload] = measure(subject, workload, RUNS)["runs"]
        print(json.dumps({"shape": options.shape.name, "drafts": name} | figures), flush=True)
        subject.llm.close()


if __name__ == "__main__":
    main()

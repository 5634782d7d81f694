"""What JSON schemas cost: 256 constrained sequences, then free ones of the same lengths."""

import argparse
import json
import statistics
import time
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.subjects import ENGINES, Subject
from benchmarks.workloads import SAMPLED, Workloads

SEQUENCES = 256
SCHEMAS = 32
PROMPT = 512
OUTPUT = 256


def usable_constraints(subject: Subject, engine: str, path: Path) -> list[Any]:
    """The first schemas that the engine accepts."""
    holder = import_module("engine" if engine == "quire" else "vllm.sampling_params")
    found: list[Any] = []
    for line in path.read_text().split("\n"):
        if line and len(found) < SCHEMAS:
            constraint = holder.StructuredOutputsParams(json=json.loads(line)["schema"])
            try:
                generate(subject, [{"structured_outputs": constraint, "max_tokens": 1}])
            except ValueError:
                continue
            found.append(constraint)
    return found


def generate(subject: Subject, settings: list[dict[str, Any]]) -> tuple[float, int, list[int]]:
    """Seconds, steps (which vLLM doesn't report) and the lengths of the outputs."""

    def steps() -> int:
        return subject.llm.get_stats().steps if hasattr(subject.llm, "get_stats") else 0

    prompts = [{"prompt_token_ids": subject.workloads.prompt(PROMPT)} for _ in settings]
    params = [subject.module.SamplingParams(**SAMPLED | each) for each in settings]
    steps_before = steps()
    start = time.perf_counter()
    results = subject.llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    return seconds, steps() - steps_before, [len(r.outputs[0].token_ids) for r in results]


def compare(subject: Subject, constraints: list[Any]) -> dict[str, float]:
    spread = islice(cycle(constraints), SEQUENCES)
    held = [{"structured_outputs": each, "max_tokens": OUTPUT} for each in spread]
    seconds, steps, lengths = generate(subject, held)
    free = [{"max_tokens": length, "ignore_eos": True} for length in lengths]
    free_seconds, free_steps, _ = generate(subject, free)
    figures = {"tokens": sum(lengths), "seconds": seconds, "free_seconds": free_seconds}
    if steps:
        figures["ms_per_step"] = 1000 * seconds / steps
        figures["free_ms_per_step"] = 1000 * free_seconds / free_steps
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    parser.add_argument("schemas", type=Path, help='JSON lines, each with a "schema"')
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", choices=ENGINES, default="quire")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    engine = ENGINES[options.engine]
    subject = engine(options.shape, skip_tokenizer_init=False, tokenizer=options.tokenizer)
    subject.workloads = Workloads(32000)
    constraints = usable_constraints(subject, options.engine, options.schemas)
    runs = [compare(subject, constraints) for _ in range(1 + options.runs)][1:]
    medians = {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}
    ratios = [round(run["seconds"] / run["free_seconds"], 3) for run in runs]
    label = {"engine": options.engine, "shape": options.shape.name, "runs": ratios}
    print(json.dumps(label | medians))


if __name__ == "__main__":
    main()

"""Steps on the padding slot, which compile every kernel, measure memory and record the graphs."""

from dataclasses import replace

import numpy as np

from engine.kernels.attention import Layout, Shape
from engine.progress import Progress
from engine.protocol.adapters import NO_ADAPTER
from engine.protocol.steps import Drafting, PromptScoring, Step, TokenChange
from engine.protocol.worker_setup import WorkerSetup
from engine.runtime.runner import Runner

# A product of each size loads its own cuBLAS kernel, which no request should wait for.
PRODUCT_SIZES = (1, 16, 48, 96, 192, 384)
ATTENTION_SIZES = (4, 16, 32, 128)
GUESSING_ROOM = 2  # Positions. A guess that is being recorded runs twice.


def run_largest_steps(runner: Runner, setup: WorkerSetup) -> None:
    """Every kernel runs at least once here, at the sizes that need the most memory."""
    budget = setup.token_budget
    slot = runner.table.padding_slot
    k = min(setup.config.max_logprobs, setup.spec.vocab_size)
    sizes = {min(budget, size) for size in (*PRODUCT_SIZES, runner.sampler.chunk + 1)}
    if setup.config.deterministic:  # Its products choose among tiles, up to large sizes.
        sizes.update(range(64, min(budget, 1024), 64), range(1024, budget, 512))
    for tokens in Progress(sorted({*sizes, budget}), desc="Compiling kernels"):
        rows = min(tokens, setup.max_samples)
        # Each row has one token, and the first rows take the rest, as far as they have room.
        room = setup.max_model_len - 2
        counts = 1 + np.clip(tokens - rows - np.arange(rows) * room, 0, room)
        scored = min(int(counts[0]), runner.sampler.chunk)
        scorings = [PromptScoring(row=0, start=0, count=scored, k=k)]
        for step in _with_and_without_adapters(_step(slot, counts, scorings), runner):
            runner.forward(_drafting(step, runner))
            runner.collect()
    runner.forward(_step(slot, np.array([min(budget, setup.max_model_len - 1)])))  # A long prompt.
    runner.collect()
    runner.sampler.warm_head()
    for shape in _other_decode_shapes(runner):
        runner.forward(_step(slot, np.ones(1, np.int64)), _layout(slot, shape))
        runner.collect()


def record_graphs(runner: Runner) -> None:
    shapes = runner.shapes
    slot = runner.table.padding_slot
    if not shapes.samples:
        return
    steps = _with_and_without_adapters(_step(slot, np.ones(1, np.int64)), runner)
    work: list[tuple[Step, Layout | None]] = []
    work += [(step, _layout(slot, shape)) for shape in shapes.all() for step in steps]
    work += [(_step(slot, np.ones(rows, np.int64)), None) for rows in reversed(shapes.samples)]
    with runner.graphs.recording():
        for index, (step, layout) in enumerate(Progress(work, desc="Recording CUDA graphs")):
            runner.forward(step if layout else _drafting(step, runner), layout)
            if index > 0:  # As in the driver's loop, the host stays one step ahead.
                runner.collect()
        runner.collect()


def _other_decode_shapes(runner: Runner) -> list[Shape]:
    """Attention chooses its tiles by the number of decodes. Recording graphs meets them all."""
    shapes = []
    if runner.cache.shares_prefixes:
        shapes.append(Shape(tokens=1, decodes=1, prefills=0, shares=True))
    if not runner.shapes.samples:
        sizes = {min(size, runner.shapes.max_decodes) for size in ATTENTION_SIZES}
        shapes += [Shape(tokens=size, decodes=size, prefills=0) for size in sorted(sizes)]
    return shapes


def _step(slot: int, counts: np.ndarray, scorings: list[PromptScoring] | None = None) -> Step:
    return Step(
        slots=np.full_like(counts, slot),
        starts=np.zeros_like(counts),
        counts=counts,
        samples=np.ones_like(counts),
        guided=np.zeros(len(counts), bool),
        # Rewriting a token that is 0 already compiles the kernel that writes slots.
        new_tokens=[TokenChange(slot, position=0, token=0)],
        scorings=scorings or [],
    )


def _with_and_without_adapters(step: Step, runner: Runner) -> list[Step]:
    """Rows that all name the base model launch the adapters' kernels all the same."""
    adapted = replace(step, adapters=np.full_like(step.slots, NO_ADAPTER))
    return [adapted, step] if runner.usher else [step]


def _drafting(step: Step, runner: Runner) -> Step:
    """The same with a guess for as many of its rows as may have one."""
    if runner.proposer is None:
        return step
    has_room = step.counts + GUESSING_ROOM <= runner.table.max_length
    rows = np.flatnonzero(has_room)[: runner.proposer.most_rows]
    return replace(step, drafting=Drafting(rows, length=1)) if len(rows) else step


def _layout(slot: int, shape: Shape) -> Layout:
    """The least that fills each part of a shape."""
    prefill_counts = np.ones(min(shape.prefills, 1), np.int64)
    decodes = int(shape.tokens > len(prefill_counts))
    positions = np.zeros(decodes + len(prefill_counts), np.int64)
    return Layout(shape, positions + slot, positions, decodes, prefill_counts, shared=[])

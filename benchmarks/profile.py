"""Says where the GPU's time goes in one offline workload, and how much of the time it is busy."""

import argparse
from collections import Counter

from torch.profiler import ProfilerActivity, profile

from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.subjects import Quire, Subject, setting
from benchmarks.workloads import NAMES, Batch


def describe(subject: Subject, batch: Batch, kernels_shown: int = 14) -> str:
    steps = subject.llm.get_stats().steps
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        seconds, _ = subject.run(batch)
    steps = subject.llm.get_stats().steps - steps
    assert trace.profiler is not None
    events = sorted(
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in trace.profiler.kineto_results.events()
        if event.device_type().name == "CUDA"
    )
    # Kernels overlap at their ends, so each is charged only for how far it moves the finish.
    charged: Counter[str] = Counter()
    finish = 0
    for start, end, name in events:
        # cuBLAS has a kernel for each size of product.
        kernel = "cuBLAS" if name.startswith("nvjet") else name.removeprefix("void ")[:48]
        charged[kernel] += max(end - max(start, finish), 0)
        finish = max(finish, end)
    busy = charged.total()
    lines = [
        f"{steps} steps of {1e3 * seconds / steps:.3f} ms; GPU busy {busy / 1e9 / seconds:.1%} of "
        f"the call, and {busy / (finish - events[0][0]):.1%} from its first kernel to its last"
    ]
    lines += [f"{ns / 1e6 / steps:8.3f} {name}" for name, ns in charged.most_common(kernels_shown)]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    parser.add_argument("workloads", nargs="+", choices=NAMES)
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="NAME=VALUE")
    options = parser.parse_args()
    subject = Quire(options.shape, **dict(options.set))
    describe(subject, subject.workloads.single())  # The profiler's own start is slow.
    for name in options.workloads:
        print(f"{name}: {describe(subject, subject.workloads.batch(name))}", flush=True)


if __name__ == "__main__":
    main()

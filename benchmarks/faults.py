"""Strikes the processes of a server that `benchmarks.server` started, for the soak."""

import itertools

import psutil

# Each hits the youngest process of its kind. After the first, those all belong to one replica, so
# the other lives throughout and would show a leak.
FAULTS = {
    "killed replica": ("QuireReplica", psutil.Process.kill),
    "killed rank": ("ray::Rank", psutil.Process.kill),
    "killed driver": ("ray::DriverActor", psutil.Process.kill),
    "stopped rank": ("ray::Rank", psutil.Process.suspend),
}


class Faults:
    def __init__(self, calm_s: float) -> None:
        self.calm_s = calm_s  # From the end of one recovery to the next fault.
        self._turns = itertools.cycle(FAULTS)

    def strike(self) -> tuple[str, psutil.Process]:
        """The next fault's name, and the process that it hit."""
        name = next(self._turns)
        title, act = FAULTS[name]
        victim = max(titled(title), key=psutil.Process.create_time)
        act(victim)
        return name, victim


def titled(title: str) -> list[psutil.Process]:
    ours = set(psutil.Process().children(recursive=True))
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if process in ours and title in " ".join(process.info["cmdline"] or ())
    ]

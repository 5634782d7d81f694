"""Strikes the processes of a server that `benchmarks.server` started, for the soak."""

import psutil

RANK = "ray::Rank"
# Each hits the youngest process of its kind. After the first, those all belong to one replica, so
# the other lives throughout and would show a leak.
FAULTS = {
    "killed replica": ("QuireReplica", psutil.Process.kill),
    "killed rank": (RANK, psutil.Process.kill),
    "killed driver": ("ray::DriverActor", psutil.Process.kill),
    "stopped rank": (RANK, psutil.Process.suspend),
}


class Faults:
    def __init__(self, calm_s: float) -> None:
        self.calm_s = calm_s  # From the end of one recovery to the next fault.
        self._strikes = 0

    def is_due(self, seconds_left: float) -> bool:
        """Each fault strikes at least once, however slow the machine."""
        return self._strikes < len(FAULTS) or seconds_left > 3 * self.calm_s

    def strike(self) -> tuple[str, psutil.Process]:
        """The next fault's name, and the process that it hit."""
        name = list(FAULTS)[self._strikes % len(FAULTS)]
        self._strikes += 1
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

"""Runs each of a model's collectives between local ranks, and checks every element."""

import os
import socket
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, distributed

from cluster.trials.deadline import Begin, TrialFailed, run_together
from engine.frontend.model_info import TOKEN_BUDGETS
from engine.models.parallel import Group
from engine.runtime.graphs import Graphs

HIDDEN_SIZE = 4096
ROUNDS = 3  # The first records the graph, and the others replay it with new values.


@dataclass(frozen=True)
class Team:
    ranks: int
    device: str
    ranks_per_gpu: int = 1

    @property
    def backend(self) -> str:
        return "nccl" if self.device == "cuda" and self.ranks_per_gpu == 1 else "gloo"

    @property
    def token_counts(self) -> tuple[int, ...]:
        """NCCL chooses its algorithm by size: one decode, a batch of them, and the largest step."""
        return 1, 128, TOKEN_BUDGETS[self.device]


def try_collectives(team: Team, *, timeout_s: float) -> int:
    """Returns the most GPU memory that they took on any rank, in bytes."""
    with tempfile.TemporaryDirectory(prefix="quire-") as folder:
        jobs = {
            f"rank {rank}": partial(_be_rank, team, rank, f"{folder}/store")
            for rank in range(team.ranks)
        }
        return max(run_together(jobs, timeout_s=timeout_s))


def check_collectives(group: Group, team: Team, begin: Begin) -> None:
    """On one rank of a group that has joined."""
    cases = [(name, tokens) for name in COLLECTIVES for tokens in team.token_counts]
    for name, tokens in cases:
        begin(f"in {name} of {tokens:,} tokens")
        _check(COLLECTIVES[name], group, tokens, team.device, Graphs())
    if group.capturable:
        for name, tokens in cases:
            begin(f"in {name} of {tokens:,} tokens in a CUDA graph")
            with (graphs := Graphs()).recording():
                _check(COLLECTIVES[name], group, tokens, team.device, graphs)
    begin("finding the least of the ranks' numbers")
    if (least := group.minimum(group.size - group.rank)) != 1:
        raise TrialFailed(f"it got {least}, and not 1")


def _be_rank(team: Team, rank: int, store: str, begin: Begin) -> int:
    loopback = socket.if_indextoname(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback}")
    begin("opening its device")
    if team.device == "cuda":
        torch.cuda.set_device(rank // team.ranks_per_gpu)
    used_before = _used_outside_torch(team.device)
    begin("joining the others")
    distributed.init_process_group(
        team.backend,
        store=distributed.FileStore(store, team.ranks),
        rank=rank,
        world_size=team.ranks,
        device_id=torch.device("cuda", rank) if team.backend == "nccl" else None,
    )
    check_collectives(Group.current(), team, begin)
    return _used_outside_torch(team.device) - used_before


def _used_outside_torch(device: str) -> int:
    if device == "cpu":
        return 0
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


@dataclass(frozen=True)
class Collective:
    run: Callable[[Group, Tensor], Tensor]
    wanted: Callable[[Tensor], Tensor]  # From all ranks' inputs: [ranks, tokens, hidden].


def _broadcast(group: Group, x: Tensor) -> Tensor:
    group.broadcast(x)
    return x


COLLECTIVES = {
    "all_reduce": Collective(lambda group, x: group.all_reduce(x), lambda inputs: inputs.sum(0)),
    "all_gather": Collective(lambda group, x: group.all_gather(x), lambda inputs: inputs),
    "broadcast": Collective(_broadcast, lambda inputs: inputs[0]),
}


def _check(collective: Collective, group: Group, tokens: int, device: str, graphs: Graphs) -> None:
    given = _inputs(group.size, tokens, device, seed=0)[group.rank]
    got = torch.empty_like(collective.wanted(given.expand(group.size, -1, -1)))

    def work() -> None:
        got.copy_(collective.run(group, given.clone()))

    for seed in range(ROUNDS):
        inputs = _inputs(group.size, tokens, device, seed)
        given.copy_(inputs[group.rank])
        graphs.run("work", work)
        if wrong := int(torch.count_nonzero(got != collective.wanted(inputs))):
            raise TrialFailed(f"{wrong:,} of {got.numel():,} values are wrong")


def _inputs(ranks: int, tokens: int, device: str, seed: int) -> Tensor:
    """Every rank's, drawn alike on all. They are so small that any order of sums is exact."""
    generator = torch.Generator().manual_seed(seed)
    rows, columns = (
        torch.randint(-2, 3, shape, generator=generator).to(device, torch.float16)
        for shape in ((ranks, tokens, 1), (ranks, 1, HIDDEN_SIZE))
    )
    return rows + columns

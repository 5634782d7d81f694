"""The order in which the keeper runs a trainer's commands, without Ray."""

import asyncio
from types import SimpleNamespace

from cluster.keeper import Keeper
from engine.protocol.commands import Pause, Resume


class SlowModel:
    """Its one replica has requests that never end."""

    def __init__(self):
        self.members = {"one": SimpleNamespace(id="one", call=self._call)}

    async def acquire(self):
        pass

    async def _call(self, method, command=None):
        if command is not None and command.needs_idle:
            await asyncio.Event().wait()


def test_a_command_waits_for_those_of_its_own_model_alone():
    async def steer():
        keeper = object.__new__(Keeper.__ray_actor_class__)
        models = {"a": SlowModel(), "b": SlowModel()}
        keeper._directory = SimpleNamespace(loaded=lambda: asyncio.sleep(0), find=models.get)
        keeper._fleets = {}
        orders = [("a", Pause("wait")), ("a", Resume()), ("b", Pause())]
        tasks = [asyncio.create_task(keeper.control(*order)) for order in orders]
        await asyncio.wait_for(tasks[-1], timeout=10)
        return [task.done() for task in tasks]

    assert asyncio.run(steer()) == [False, False, True]

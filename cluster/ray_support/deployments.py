"""Which deployments of a model Serve still has a use for, as its controller knows them."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Census:
    """Serve gives an application a new code version whenever it is deployed."""

    code_versions: dict[str, str]  # By replica id, of those that start or drain too.
    arguments: list[bytes]  # Pickled, with which each deployment would start a replica now.

    def needs(self, origin: str, code_version: str | None) -> bool:
        is_wanted = any(origin.encode() in arguments for arguments in self.arguments)
        return is_wanted or code_version in self.code_versions.values()


async def take_census(controller: Any) -> Census | None:
    """None while a controller that has restarted is finding its replicas."""
    return await controller.__ray_call__.remote(_count)


def _count(controller: Any) -> Census | None:
    if not controller.done_recovering_event.is_set():
        return None
    census = Census({}, [])
    for state in controller.deployment_state_manager._deployment_states.values():
        for replica in state._replicas.get():
            if replica.version is not None:
                replica_id = replica.replica_id.to_full_id_str()
                census.code_versions[replica_id] = replica.version.code_version
        target = state._target_state
        if target.info is not None and not target.deleting:
            census.arguments.append(target.info.replica_config.serialized_init_args or b"")
    return census

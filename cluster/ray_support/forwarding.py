"""Gives a cluster's workers the caller's settings for the Hub, NCCL and the like.

Ray writes a runtime environment's variables to its logs and to workers' command lines, and these
hold tokens. So they travel through Ray's key-value store, and a hook sets them in each new worker.
"""

import json
import os
from collections.abc import Mapping

from ray._private.ray_constants import WORKER_PROCESS_SETUP_HOOK_ENV_VAR

from cluster.ray_support.core import read_record, write_record

PREFIXES = ("HF_HUB_", "HF_XET_", "NCCL_", "TORCH_NCCL_", "GLOO_", "OTEL_")
TOKENS = {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}
NAMES = TOKENS | {"HF_ENDPOINT", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
OF_ONE_MACHINE = {"HF_HUB_CACHE", "HF_XET_CACHE", "NCCL_HOSTID"}
DEVICE_NAMES = {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "NCCL_IB_HCA"}
RECORD = "environment"

# For a runtime environment's `env_vars`. Ray skips its `worker_process_setup_hook` in our jobs.
ADOPTING = {WORKER_PROCESS_SETUP_HOOK_ENV_VAR: f"{__name__}.adopt_published"}


def forwarded_variables() -> dict[str, str]:
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if (name in NAMES or name.startswith(PREFIXES)) and name not in OF_ONE_MACHINE
    }


def adopt_variables(variables: Mapping[str, str]) -> None:
    """The caller's values win, except that a node knows its own network devices best."""
    for name, value in variables.items():
        if name not in DEVICE_NAMES or name not in os.environ:
            os.environ[name] = value


def publish_variables() -> dict[str, str]:
    """Replace those of the last deployment. Returns the ones that call for new replicas."""
    variables = forwarded_variables()
    # An update from a shell without the token must not lock unchanged models out of the Hub.
    kept = {} if TOKENS & variables.keys() else _published()
    tokens = {name: value for name, value in kept.items() if name in TOKENS}
    write_record(RECORD, json.dumps(tokens | variables).encode())
    return {name: value for name, value in variables.items() if name not in TOKENS}


def adopt_published() -> None:
    adopt_variables(_published())


def _published() -> dict[str, str]:
    return json.loads(read_record(RECORD) or b"{}")

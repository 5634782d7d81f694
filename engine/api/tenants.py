"""Who is asking: the API keys, and what each may ask for."""

import hashlib
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from engine.api.errors import ApiError
from engine.protocol.messages import DEFAULT_TENANT


@dataclass(frozen=True)
class Tenant:
    """The holder of one key. Its name scopes its cached prefixes, files, batches and metrics."""

    name: str = DEFAULT_TENANT
    highest_priority: int | None = None  # The lowest number that it may ask for.
    requests_per_minute: int | None = None

    def priority_for(self, asked: int | None) -> int:
        if self.highest_priority is None:
            return asked or 0
        if asked is None:
            return max(self.highest_priority, 0)
        if asked < self.highest_priority:
            message = f"priority is {asked}, and this key may ask for {self.highest_priority}"
            raise ApiError(403, f"{message} or above", "priority", "priority_not_allowed")
        return asked


@dataclass(frozen=True)
class Admin:
    """Whoever may pause the engines and change their weights."""

    digest: bytes
    weights_root: Path | None = None  # The folder under which it may name checkpoints.

    @classmethod
    def of(cls, key: str, weights_root: Path | None = None) -> "Admin":
        return cls(_digest(key.strip().encode()), weights_root)

    def admit(self, credentials: Iterable[bytes]) -> None:
        if self.digest not in map(_digest, credentials):
            message = "this route needs the admin key; send 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")


@dataclass(frozen=True)
class Keys:
    """Only digests are kept, so a key shows in no log, and a lookup's time gives none away."""

    tenants: dict[bytes, Tenant] | None = None  # None admits everyone, as the default tenant.
    admin: Admin | None = None

    @classmethod
    def of(cls, tenants: dict[str, Tenant]) -> "Keys":
        return cls({_digest(key.strip().encode()): tenant for key, tenant in tenants.items()})

    def admit(self, credentials: Iterable[bytes]) -> Tenant:
        """The tenant of the first key that is known."""
        if self.tenants is None:
            return Tenant()
        for key in credentials:
            if tenant := self.tenants.get(_digest(key)):
                return tenant
        message = "the API key is missing or wrong; send 'Authorization: Bearer KEY' or x-api-key"
        raise ApiError(401, message, code="invalid_api_key")

    def named(self, name: str) -> Tenant:
        """For stored work, which goes on even if its tenant's key is gone."""
        known = (self.tenants or {}).values()
        return next((tenant for tenant in known if tenant.name == name), Tenant(name))


NO_KEYS = Keys()


class RateLimits:
    """A token bucket for each tenant, which holds a minute's requests and refills evenly."""

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}

    def spend(self, tenant: Tenant) -> None:
        """Count one request, or refuse it."""
        if tenant.requests_per_minute is None:
            return
        now = time.monotonic()
        refill = max(self._full_at.get(tenant.name, now) - now, 0) + 60 / tenant.requests_per_minute
        if (wait := round(refill - 60, 6)) > 0:
            message = f"this key may send {tenant.requests_per_minute:,} requests a minute"
            raise ApiError(429, message, code="rate_limit_exceeded", retry_after=math.ceil(wait))
        self._full_at[tenant.name] = now + refill


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()

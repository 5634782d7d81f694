"""The API keys of a server: its single key, those of its tenants' file, and the admin's."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from cluster.yaml_files import read_yaml
from engine.api.tenants import NO_KEYS, Admin, Keys, Tenant
from engine.errors import StartupError

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
EXAMPLE = "as in `team: {key: SECRET}`"


class _KeyEntry(msgspec.Struct):
    key: str | list[str]  # Several, while one replaces another.
    highest_priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] = 0
    requests_per_minute: Annotated[int, msgspec.Meta(ge=1)] | None = None


def load_keys(
    single: str | None, path: str | None, admin_key: str | None = None, root: str | None = None
) -> Keys:
    tenants = _load_tenants(single, path)
    if admin_key is None:
        if root is not None:
            raise StartupError("weights_root needs admin_key")
        return Keys.of(tenants) if tenants else NO_KEYS
    if admin_key.strip() in tenants:
        raise StartupError("admin_key must differ from every API key")
    folder = None if root is None else Path(root).expanduser().absolute()
    if folder is not None and not folder.is_dir():
        raise StartupError(f"weights_root {root} is not a folder")
    keys = Keys.of(tenants | {admin_key: Tenant()}) if tenants else NO_KEYS  # It may generate too.
    return replace(keys, admin=Admin.of(admin_key, folder))


def _load_tenants(single: str | None, path: str | None) -> dict[str, Tenant]:
    tenants = {single.strip(): Tenant()} if single else {}
    for name, entry in _read_entries(path).items() if path else ():
        tenant = Tenant(name, entry.highest_priority, entry.requests_per_minute)
        keys = [entry.key] if isinstance(entry.key, str) else entry.key
        if not keys or not all(key.strip() for key in keys):
            raise StartupError(f"{path}: the key of {name} is empty; quote one that starts with #")
        for key in map(str.strip, keys):
            if tenants.setdefault(key, tenant) != tenant:
                raise StartupError(f"{path}: {name} has the same key as {tenants[key].name}")
    return tenants


def _read_entries(path: str) -> dict[str, _KeyEntry]:
    entries = read_yaml(path, is_secret=True)
    if not entries or not isinstance(entries, dict):
        raise StartupError(f"{path} must give each tenant's name with its key, {EXAMPLE}")
    for number, (name, entry) in enumerate(entries.items(), 1):
        if not NAME.fullmatch(name) or not isinstance(entry, dict):  # Either may be a key.
            raise StartupError(
                f"{path}: entry {number} needs a name of up to 64 letters, digits and _.@- "
                f"and then its settings, {EXAMPLE}"
            )
    return {name: _checked(path, name, entry) for name, entry in entries.items()}


def _checked(path: str, name: str, entry: dict[str, Any]) -> _KeyEntry:
    fields = {field.replace("-", "_"): value for field, value in entry.items()}
    if not fields.keys() <= set(_KeyEntry.__struct_fields__):  # The stranger may be `key:SECRET`.
        known = ", ".join(_KeyEntry.__struct_fields__)
        raise StartupError(f"{path}: the entry of {name} has a field other than {known}")
    try:
        return msgspec.convert(fields, _KeyEntry, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: the entry of {name} is wrong: {error}") from None

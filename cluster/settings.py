"""What to serve and where: one schema for flags, YAML files and `serve run` arguments."""

import os
import re
import ssl
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from cluster.logs import logger
from cluster.setting_values import read_value
from cluster.yaml_files import GUARDS, read_yaml
from engine.config import EngineConfig, Words, listed, option, repeated
from engine.errors import StartupError
from engine.frontend.vllm_names import VLLM_ONLY, advice, why_needless

if TYPE_CHECKING:
    from engine.api.responses.store import Retention
    from engine.api.tenants import Keys

KEY_VARIABLES = ("QUIRE_API_KEY", "VLLM_API_KEY")  # A server that came from vLLM must not open up.
ADMIN_KEY_VARIABLE = "QUIRE_ADMIN_KEY"
ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")


@dataclass(frozen=True, kw_only=True)
class ReplicaConfig:
    """How many copies of one model run, and what each may take."""

    min_replicas: int = option(
        1, "Fewest replicas; with 0, the first request wakes the model.", at_least=0
    )
    max_replicas: int | None = option(
        None, "Most replicas (default: min_replicas, or 1).", at_least=1
    )
    target_load: float = option(0.8, "The load to keep a replica at, where 1 is a full engine.")
    upscale_delay_s: float = option(
        10.0, "Seconds of high load before a replica is added.", at_least=0
    )
    downscale_delay_s: float = option(
        300.0, "Seconds of low load before a replica is removed.", at_least=0
    )
    drain_timeout_s: float = option(
        1800.0, "Seconds that a leaving replica or server has to finish its requests.", at_least=0
    )
    max_queued_requests: int = option(
        4096, "Requests that may wait for a replica; one more gets a 429.", at_least=0
    )
    cpus_per_rank: int | None = option(
        None, "Cores for a worker (default: an even share here, 1 on a cluster).", at_least=1
    )

    def __post_init__(self) -> None:
        if self.most < self.min_replicas:
            raise StartupError(
                f"max_replicas {self.most} is less than min_replicas {self.min_replicas}"
            )
        if not 0 < self.target_load <= 100:
            raise StartupError(f"target_load must be above 0; got {self.target_load}")

    @property
    def most(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The endpoint that all models share."""

    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for every interface.")
    port: int = option(8000, "The port to listen on; 0 takes a free one.", at_least=0)
    api_key: str | None = option(
        None, "The key that every route but /health asks for (default: $QUIRE_API_KEY)."
    )
    api_keys_file: str | None = option(
        None, "A YAML file of further keys, each with a tenant's name and limits."
    )
    admin_key: str | None = option(
        None, "A separate key that turns on a trainer's routes (default: $QUIRE_ADMIN_KEY)."
    )
    weights_root: str | None = option(
        None, "The folder under which the admin may name checkpoints and adapters (default: none)."
    )
    allowed_origins: Words = option(
        None, "Origins whose web pages may call the server (CORS), or * for all (default: none)."
    )
    ssl_certfile: str | None = option(None, "A PEM certificate chain, to serve HTTPS.")
    ssl_keyfile: str | None = option(None, "Its private key, unless the first file holds it too.")
    otlp_traces_endpoint: str | None = option(
        None, "An OpenTelemetry collector for traces: http://, https:// or grpc://HOST:PORT."
    )
    gateways: int = option(
        1, "Processes on the head node that hold the clients' streams.", at_least=1
    )
    batch_dir: str | None = option(
        None, "The folder of files, batches and responses (default: under ~/.local/state/quire)."
    )
    response_store_mb: int = option(
        1024, "MiB of responses to keep for previous_response_id; 0 keeps none.", at_least=0
    )
    response_store_hours: float = option(168.0, "How long a response is kept.", at_least=0)
    address: str | None = option(
        None, "A running Ray cluster to deploy on, 'auto' or HOST:PORT (default: start one)."
    )

    def __post_init__(self) -> None:
        if self.port > 65535:
            raise StartupError(f"port must be at most 65535; got {self.port}")
        if not self.host.strip():
            raise StartupError("host is empty; give an address, or 0.0.0.0 for every interface")
        for name in GUARDS:
            if (value := getattr(self, name)) is not None and not value.strip():
                raise StartupError(f"{name} is empty; give one, or leave it out to serve without")
        if self.otlp_traces_endpoint is not None:
            _check_collector(self.otlp_traces_endpoint)
        for origin in self.origins:
            if not ORIGIN.fullmatch(origin):
                raise StartupError(
                    "each of allowed_origins must be * or as a browser sends it, such as "
                    f"https://example.com:8443, in lower case and with no path; got {origin!r:.80}"
                )

    @property
    def origins(self) -> tuple[str, ...]:
        return listed(self.allowed_origins)

    @cached_property
    def keys(self) -> "Keys":
        from cluster.keys import load_keys  # It brings numpy, which `--help` can do without.

        return load_keys(self.api_key, self.api_keys_file, self.admin_key, self.weights_root)

    @property
    def retention(self) -> "Retention":
        from engine.api.responses.store import Retention

        size = self.response_store_mb * 2**20 if self.response_store_hours else 0
        return Retention(size, self.response_store_hours * 3600)

    @property
    def is_local(self) -> bool:
        return self.host in ("localhost", "::1") or self.host.startswith("127.")

    @property
    def batch_folder(self) -> Path:
        folder = self.batch_dir or f"~/.local/state/quire/batches-{self.port}"
        return Path(folder).expanduser().absolute()


@dataclass(frozen=True)
class ModelConfig:
    engine: EngineConfig
    replicas: ReplicaConfig


@dataclass(frozen=True)
class Settings:
    server: ServerConfig
    models: list[ModelConfig]


def load_settings(given: Mapping[str, Any]) -> Settings:
    """Check flags or arguments. `config` names a YAML file, whose values the others override."""
    overrides = _checked(given, ServerConfig, EngineConfig, ReplicaConfig, also=["config"])
    path = overrides.pop("config", None)
    shared = _checked(
        read_yaml(path) if path else {}, ServerConfig, EngineConfig, ReplicaConfig, also=["models"]
    )
    entries = shared.pop("models", [{}])
    if not entries or not isinstance(entries, list):
        raise StartupError("models must be a list with an entry for each model")
    models = []
    for entry in entries:
        values = shared | _checked(entry, EngineConfig, ReplicaConfig) | overrides
        if not values.get("model"):
            raise StartupError("name a model: a folder, or a name on the Hugging Face Hub")
        models.append(ModelConfig(_build(EngineConfig, values), _build(ReplicaConfig, values)))
    names = [name for model in models for name in model.engine.names]
    if twice := repeated(names):
        raise StartupError(f"two models are named {twice[0]!r}; set served_model_name")
    names += [module.name for model in models for module in model.engine.first_adapters]
    if twice := repeated(names):
        raise StartupError(f"two of the models and adapters are named {twice[0]!r}")
    return Settings(load_server(shared | overrides, strict=False), models)


def load_server(given: Mapping[str, Any], *, strict: bool = True) -> ServerConfig:
    values = _checked(given, ServerConfig) if strict else dict(given)
    if not values.get("api_key"):
        values["api_key"] = _key_from_environment(blank=values.get("api_key"))
    if values.get("admin_key") is None:
        values["admin_key"] = os.environ.get(ADMIN_KEY_VARIABLE)
    server = _build(ServerConfig, values)
    is_open = server.keys.tenants is None  # A wrong file stops the start here, before any model.
    if is_open and {"api_key", "api_keys_file"} & given.keys():  # Serve reads a blank as null.
        logger.warning("The setting for the API key is null, so the server asks for no key")
    if server.ssl_certfile or server.ssl_keyfile:
        _check_certificate(server.ssl_certfile, server.ssl_keyfile)
    return server


def _key_from_environment(blank: str | None) -> str | None:
    """A variable that is set and empty is likely a mistake, which would leave the server open."""
    given = {name: os.environ[name] for name in KEY_VARIABLES if name in os.environ}
    for key in given.values():
        if key.strip():
            return key
    if given:
        raise StartupError(f"${min(given)} is empty; give a key, or unset it to serve without one")
    return blank


def _check_collector(endpoint: str) -> None:
    with suppress(ValueError):
        url = urlsplit(endpoint)
        if url.scheme in ("http", "https", "grpc") and url.hostname and url.port != 0:
            return
    raise StartupError(
        "otlp_traces_endpoint must be an http://, https:// or grpc:// address, such as "
        "http://localhost:4318"
    )


def _check_certificate(certfile: str | None, keyfile: str | None) -> None:
    if certfile is None:
        raise StartupError("ssl_keyfile needs ssl_certfile")
    try:
        # With a password given, OpenSSL asks for none on the terminal.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certfile, keyfile, password="")
    except OSError as error:
        cause = "they must be a PEM certificate and its unencrypted key"
        cause = cause if isinstance(error, ssl.SSLError) else str(error.strerror).lower()
        raise StartupError(f"can't use {certfile} and {keyfile or 'its key'}: {cause}") from None


def _checked(values: Any, *kinds: type, also: Iterable[str] = ()) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise StartupError(f"expected settings in the form `name: value`; got {values!r:.60}")
    known = {setting.name: setting for kind in kinds for setting in fields(kind)}
    result = {}
    for key, value in values.items():
        name = str(key).replace("-", "_")
        if name in known:
            result[name] = read_value(known[name], value)
        elif name in also:
            result[name] = value
        elif name in VLLM_ONLY:
            logger.warning("%s is not needed: %s", name, why_needless(name, value))
        elif name in {setting.name for setting in fields(ServerConfig)}:
            raise StartupError(f"{name} is the same for all models; move it to the top level")
        else:
            raise StartupError(f"unknown setting {key!r}{advice(name, [*known, *also])}")
    return result


def _build(kind: type, values: Mapping[str, Any]) -> Any:
    return kind(**{s.name: values[s.name] for s in fields(kind) if s.name in values})

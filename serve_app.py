"""What `serve run` and Serve's config files import. The arguments are `quire serve`'s settings.

serve run serve_app:build model=HuggingFaceTB/SmolLM2-135M-Instruct
"""

from typing import Any

from ray.serve import Application

from cluster.deploy.applications import gateway_application, router_application
from cluster.deploy.plan import lone_application
from cluster.settings import ServerConfig, load_server
from engine.errors import StartupError


def build(arguments: dict[str, Any]) -> Application:
    """One model. It can stand alone, or behind the gateway."""
    return lone_application(arguments)


def gateway(arguments: dict[str, Any]) -> Application:
    """The endpoint of all models: it routes each request, and holds its stream."""
    return gateway_application(_entrance(arguments))


def router(arguments: dict[str, Any]) -> Application:
    """In front of several gateways, with HAProxy: it sends each request to one of them."""
    return router_application(_entrance(arguments))


def _entrance(arguments: dict[str, Any]) -> ServerConfig:
    server = load_server(arguments)
    if server.otlp_traces_endpoint:
        raise StartupError("replicas send the traces; set otlp_traces_endpoint on serve_app:build")
    return server

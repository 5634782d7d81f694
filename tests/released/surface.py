"""Describes what programs can rely on: exports, arguments, flags, YAML keys, routes and metrics.

A release's description is kept in a folder named after its commit. To write one, serve any chat
model from that commit without Ray (a cluster's metrics have more labels), and run
`python -m tests.released.surface URL` in its checkout.
"""

import argparse
import dataclasses
import inspect
import json
import sys
from importlib import import_module

import httpx
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from cluster import cli
from cluster.routing.picker import Report
from cluster.settings import ReplicaConfig, ServerConfig
from engine import EngineConfig
from engine.protocol.messages import Stats

CONTEXT_METHODS = ("__enter__", "__exit__")
SCORED = {"max_tokens": 2, "ignore_eos": True, "prompt_logprobs": 1, "return_token_ids": True}
CHAT = SCORED | {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "prompt_logprobs": None}
EXCHANGES = {
    "completion": ("/v1/completions", SCORED | {"prompt": "Hi there", "logprobs": 1}),
    "completion stream": ("/v1/completions", SCORED | STREAMED | {"prompt": "Hi", "logprobs": 1}),
    "chat": ("/v1/chat/completions", CHAT | {"top_logprobs": 1}),
    "chat stream": ("/v1/chat/completions", CHAT | STREAMED),
    "tokenize": ("/tokenize", {"prompt": "Hi", "return_token_strs": True}),
    "detokenize": ("/detokenize", {"tokens": [5]}),
    "error": ("/v1/completions", {"prompt": "Hi", "n": 0}),
}


def signatures():
    """By dotted name, the parameters of each exported callable and of its public methods."""
    exported = {
        f"{package}.{name}": getattr(import_module(package), name)
        for package in ("engine", "cluster")
        for name in import_module(package).__all__
    }
    serve_app = import_module("serve_app")
    for name in ("build", "gateway", "router"):
        exported[f"serve_app.{name}"] = getattr(serve_app, name)
    found = {}
    for name, value in exported.items():
        found[name] = _parameters(value)
        for method, function in inspect.getmembers(value, inspect.isfunction):
            if not method.startswith("_") or method in CONTEXT_METHODS:
                found[f"{name}.{method}"] = _parameters(function)
    return found


def attributes():
    """What can be read from results and settings, and what catches each error."""
    engine = import_module("engine")
    classes = {name: getattr(engine, name) for name in engine.__all__}
    classes |= {"LLM.get_stats()": Stats, "Client.status()": Report}
    return {name: _attributes(kind) for name, kind in classes.items()}


def flags():
    """By command, each flag and whether it takes a value."""
    _, commands = cli._build_parser()
    return {
        command: {
            flag: action.nargs != 0
            for action in parser._actions
            if not isinstance(action, argparse._HelpAction)
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in commands.items()
    }


def yaml_keys():
    """Each key with its default."""
    kinds = (EngineConfig, ReplicaConfig, ServerConfig)
    settings = [setting for kind in kinds for setting in dataclasses.fields(kind)]
    return {setting.name: setting.default for setting in settings if setting.name != "model"}


def http(client):
    """The routes, the fields of bodies and replies, and the metrics of a running server."""
    document = client.get("/openapi.json").json()
    routes = [f"{verb} {path}" for path, verbs in document["paths"].items() for verb in verbs]
    bodies = [
        f"{name}.{field}"
        for name, schema in document["components"]["schemas"].items()
        for field in schema.get("properties", ())
    ]
    replies = set(_paths("models", client.get("/v1/models").json()))
    for name, (route, body) in EXCHANGES.items():
        for event in client.post(route, json=body).text.split("\n\n"):
            if event not in ("", "data: [DONE]"):
                replies.update(_paths(name, json.loads(event.removeprefix("data: "))))
    metrics = {
        f"{family.type} {sample.name} {label}"
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        for label in sample.labels
    }
    parts = {"routes": routes, "body fields": bodies, "reply fields": replies, "metrics": metrics}
    return {name: sorted(part) for name, part in parts.items()}


def _parameters(function):
    """Each as [name, kind, default], where a parameter that is required has no default."""
    if inspect.isclass(function) and issubclass(function, Exception):
        function = function.__init__
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def _attributes(kind):
    names = [name for name, value in vars(kind).items() if isinstance(value, property)]
    if dataclasses.is_dataclass(kind):
        names += [field.name for field in dataclasses.fields(kind)]
    elif issubclass(kind, msgspec.Struct):
        names += kind.__struct_fields__
    elif issubclass(kind, Exception):
        names += [f"is a {base.__name__}" for base in kind.__mro__]
    return sorted(names)


def _paths(prefix, value):
    """The dotted names in a reply. Scores are keyed by token, so their keys are left out."""
    if isinstance(value, list):
        for item in value:
            yield from _paths(prefix, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if prefix.endswith("prompt_logprobs"):
                yield from _paths(f"{prefix}.*", item)
            elif not prefix.endswith("logprobs.top_logprobs"):
                yield f"{prefix}.{key}"
                yield from _paths(f"{prefix}.{key}", item)


if __name__ == "__main__":
    with httpx.Client(base_url=sys.argv[1]) as connection:
        description = {
            "signatures": signatures(),
            "attributes": attributes(),
            "flags": flags(),
            "yaml keys": yaml_keys(),
            "http": http(connection),
        }
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(description), indent=1))

"""Reads the tools of a Responses body, and its choice among them, as a `Chat` has them."""

import re
from typing import Any

from engine.api.conversation import function_tool
from engine.api.reply import Json
from engine.chat.tools import NAME
from engine.errors import RequestError


class Toolbox:
    """Templates know no namespaces, so a tool in one is shown to the model as `namespace.name`."""

    def __init__(self, tools: list[Json]) -> None:
        self._tools: list[Json] = []
        self._namespaced: dict[str, Json] = {}
        for tool in tools:
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    self._add_namespace(namespace, tool.get("description"), members)
                case _:
                    self._tools.append(_tool(tool))

    def public_name(self, name: str) -> Json:
        """The fields that name a tool in a call."""
        return self._namespaced.get(name, {"name": name})

    def chat_fields(self, choice: str | Json) -> Json:
        tools = self._tools
        match choice:
            case str():
                pass
            case {"type": "function" | "custom" as kind, "name": str()}:
                choice = {"type": kind, kind: {"name": flat_name(choice)}}
            case {
                "type": "allowed_tools",
                "mode": "auto" | "required" as mode,
                "tools": list(some),
            }:
                tools = self._only(some)
                choice = mode
            case _:
                raise RequestError(
                    f"tool_choice of the type {choice.get('type')!r:.60} lacks a field or is not "
                    "supported; name a function or a custom tool, or give allowed_tools",
                    "tool_choice",
                )
        return {"tools": tools or None, "tool_choice": choice}

    def _add_namespace(self, namespace: str, about: Any, members: list[Any]) -> None:
        """Its description goes before that of its first tool."""
        if not re.fullmatch(NAME, namespace):
            raise RequestError(f"{namespace!r:.60} can't be a namespace's name", "tools")
        for place, member in enumerate(members):
            if not isinstance(member, dict) or not isinstance(member.get("name"), str):
                raise RequestError(f"each tool in the namespace {namespace} needs a name", "tools")
            public = {"name": member["name"], "namespace": namespace}
            self._namespaced[flat_name(public)] = public
            shown = member | {"name": flat_name(public)}
            if about and place == 0:
                shown["description"] = f"{about}\n{member.get('description') or ''}".strip()
            self._tools.append(_tool(shown))

    def _only(self, allowed: list[Any]) -> list[Json]:
        names = {flat_name(each) if isinstance(each, dict) else "" for each in allowed}
        if unknown := names - set(map(_name, self._tools)):
            message = f"allowed_tools names {min(unknown)!r:.80}, which is not among the tools"
            raise RequestError(message, "tool_choice")
        return [tool for tool in self._tools if _name(tool) in names]


def flat_name(named: Json) -> str:
    return ".".join(str(named[key]) for key in ("namespace", "name") if named.get(key))


def _name(tool: Json) -> str:
    return str(tool[tool["type"]].get("name"))


def _tool(tool: Json) -> Json:
    kind = tool.get("type")
    if kind == "function":
        return function_tool(tool, "parameters")
    if kind != "custom":
        raise RequestError(
            f"the tool {kind!r:.60} is hosted or built in at OpenAI, and Quire can't run it; leave "
            "it out, or give it as a function or a custom tool",
            "tools",
        )
    custom = {key: tool[key] for key in ("name", "description", "format") if tool.get(key)}
    match tool.get("format"):
        case {"type": "grammar", **grammar}:
            custom["format"] = {"type": "grammar", "grammar": grammar}
    return {"type": "custom", "custom": custom}

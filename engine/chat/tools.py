"""A request's `tools` and `tool_choice`, checked and turned into a constraint for each tool."""

import re
from collections.abc import Sequence
from typing import Any

from engine.errors import RequestError
from engine.grammar.constraint import Constraint, schema_constraint
from engine.grammar.limits import MAX_TOOLS

NAME = r"[\w.:/-]{1,128}"
_OBJECT_SPELLINGS = ("OBJECT", "dict")  # Gemini's, and that of function-calling data sets.
_NO_ARGUMENTS = {"additionalProperties": False}


def read_tools(tools: Sequence[Any] | None, tool_choice: Any) -> tuple[dict[str, Constraint], str]:
    """The arguments of the tools that may be called, and "none", "auto", "required" or "named"."""
    if len(tools or ()) > MAX_TOOLS:
        raise RequestError(f"a request may have {MAX_TOOLS} tools at most", "tools")
    arguments: dict[str, Constraint] = {}
    for tool in tools or ():
        name = name_of(tool)
        if name is None or not re.fullmatch(NAME, name):
            raise RequestError(
                "each tool must be a function or a custom tool, whose name is 1 to 128 letters, "
                f"digits or characters of '_-.:/'; got {name or tool!r:.80}",
                "tools",
            )
        if name in arguments:
            raise RequestError(f"two tools are named {name}", "tools")
        is_custom = tool.get("type") == "custom"
        arguments[name] = _input(tool["custom"]) if is_custom else _arguments(tool["function"])
    if tool_choice == "none" or (tool_choice in (None, "auto") and not arguments):
        return {}, "none"
    if tool_choice in (None, "auto", "required"):
        if not arguments:
            raise RequestError("tool_choice 'required' needs tools", "tool_choice")
        return arguments, tool_choice or "auto"
    if (name := name_of(tool_choice)) not in arguments:
        raise RequestError(
            "tool_choice must be 'none', 'auto', 'required' or one of the tools; "
            f"got {name or tool_choice!r:.80}",
            "tool_choice",
        )
    return {name: arguments[name]}, "named"


def name_of(tool: Any) -> str | None:
    match tool:
        case {"function": {"name": str(name)}} if tool.get("type", "function") == "function":
            return name
        case {"type": "custom", "custom": {"name": str(name)}}:
            return name
    return None


def _arguments(function: dict[str, Any]) -> Constraint:
    subject = f"the schema of the tool {function['name']}"
    schema = function.get("parameters") or _NO_ARGUMENTS
    types = schema.get("type", "object") if isinstance(schema, dict) else None
    if not function.get("strict") and types in _OBJECT_SPELLINGS:
        types = "object"
    if "object" not in (types if isinstance(types, list) else [types]):
        raise RequestError(f"{subject} must describe an object", "tools")
    constraint = schema_constraint(schema | {"type": "object"}, param="tools")
    return constraint._replace(subject=subject, lenient=not function.get("strict"))


def _input(custom: dict[str, Any]) -> Constraint:
    subject = f"the grammar of the tool {custom['name']}"
    match custom.get("format"):
        case None | {"type": "text"}:
            return Constraint("regex", "(?s).*", param="tools", subject=subject)
        case {"type": "grammar", "grammar": {"syntax": "regex", "definition": str(pattern)}}:
            return Constraint("regex", pattern, param="tools", subject=subject)
        case {"type": "grammar", "grammar": {"syntax": "lark", "definition": str(grammar)}}:
            return Constraint("grammar", grammar, param="tools", subject=subject)
    raise RequestError(
        f"the format of the tool {custom['name']} must be of the type 'text', or of the type "
        "'grammar' with a definition whose syntax is 'lark' or 'regex'",
        "tools",
    )

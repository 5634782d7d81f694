"""A JSON schema as a list of alternatives, each free of `$ref`, `allOf` and `anyOf`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from engine.grammar.schema import Schema, allowed_types, common_values, property_schema, type_of

_MOST = 256
_COMBINERS = {"$ref", "allOf", "anyOf", "$defs"}


@dataclass(frozen=True)
class Alternative:
    """The values that satisfy the own keywords of every part."""

    parts: tuple[dict[str, Any], ...]

    @property
    def is_free(self) -> bool:
        return all(part.keys() <= _COMBINERS for part in self.parts)

    @property
    def types(self) -> set[str]:
        """Integers count as numbers."""
        types = allowed_types(self.parts)
        return types if self.enum is None else types & set(map(type_of, self.enum))

    @property
    def enum(self) -> list[Any] | None:
        enums = self.values("enum")
        return common_values(enums) if enums else None

    def values(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def property(self, name: str) -> list[Schema]:
        return [property_schema(part, name) for part in self.parts]

    def item(self, index: int) -> list[Schema]:
        return [_item_schema(part, index) for part in self.parts]


def _item_schema(schema: dict[str, Any], index: int) -> Schema:
    prefix = schema.get("prefixItems", ())
    return prefix[index] if index < len(prefix) else schema.get("items", True)


def alternatives(schemas: Iterable[Schema], definitions: dict[str, Schema]) -> list[Alternative]:
    """Of the values that satisfy all `schemas`, which `enforceable_schema` has rewritten."""
    found = []
    waiting: list[tuple[tuple[dict[str, Any], ...], list[Schema]]] = [((), list(schemas))]
    for parts, rest in waiting:
        while rest:
            schema, *rest = rest
            if schema is False:
                break
            if schema is True or any(schema is part for part in parts):
                continue
            parts += (schema,)
            target = [definitions[schema["$ref"].split("/")[-1]]] if "$ref" in schema else []
            rest = [*target, *schema.get("allOf", ()), *rest]
            if "anyOf" in schema:
                waiting += [(parts, [option, *rest]) for option in schema["anyOf"]]
                break
        else:
            found.append(Alternative(parts))
        if len(waiting) > _MOST + sum(len(part.get("anyOf", ())) for part in parts):
            raise ValueError("it has too many alternatives for this model's format of calls")
    return [alternative for alternative in found if alternative.types]

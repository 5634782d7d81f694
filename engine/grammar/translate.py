"""Constraints turned into llguidance grammars that are known to compile and to match something."""

import json
import re
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from engine.errors import RequestError
from engine.grammar.arguments import ArgumentsGrammar
from engine.grammar.constraint import Calls, Constraint, Translation
from engine.grammar.free_input import input_grammar
from engine.grammar.gbnf import is_gbnf, translate_gbnf
from engine.grammar.lark import translate_lark
from engine.grammar.lenience import relaxed
from engine.grammar.regex import Regex, literal
from engine.grammar.rewrite import enforceable_schema
from engine.text.formats import JSON, ValueTypes

_SUBJECTS = {"json": "JSON schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_STAND_IN = "<[257]>"  # A control token of the byte tokenizer.
_EMPTY = "no output matches it"
# All but \u, with which an extra key could spell a named one and so escape that key's schema.
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}


class ConstraintTranslator:
    """Tries each grammar on a tokenizer of single bytes, so it needs nothing of the model."""

    def __init__(self) -> None:
        self._bytes = LLTokenizer("byte")

    def translate(self, parts: dict[str, Constraint], frame: str | None) -> Translation:
        """The only part's grammar, or `frame`: llguidance Lark that refers to parts as `@name`."""
        grammars = []
        unenforced = {}
        types = {}
        for name, part in parts.items():
            try:
                grammar, types[name] = self._part(part)
            except RequestError:
                if not part.lenient:
                    raise
                schema, unenforced[name] = relaxed(part.value, partial(self._compiles, part))
                grammar, types[name] = self._part(part._replace(value=schema))
            grammars.append({"name": name} | grammar)
        if frame is not None:
            grammars.insert(0, {"lark_grammar": frame})
            if fault := self._fault(*grammars):
                raise RequestError(f"the tools can't be enforced together: {fault}", "tools")
        return Translation(json.dumps({"grammars": grammars}), unenforced, types)

    def _compiles(self, part: Constraint, schema: Any) -> bool:
        try:
            self._part(part._replace(value=schema))
        except RequestError:
            return False
        return True

    def _part(self, part: Constraint) -> tuple[dict[str, Any], ValueTypes]:
        try:
            grammar, types = (
                self._call(part, part.calls) if part.calls else (self._grammar(part), {})
            )
            fault = self._fault(grammar)
        except RecursionError:
            fault = "it is nested too deeply"
        except Exception as error:  # lark and referencing meet odd input with errors of any type.
            fault = str(error) or type(error).__name__
        if fault:
            subject = part.subject or f"the {_SUBJECTS[part.kind]}"
            raise RequestError(f"{subject} is refused: {fault:.600}", part.param)
        return grammar, types

    def _call(self, part: Constraint, calls: Calls) -> tuple[dict[str, Any], ValueTypes]:
        if part.kind != "json":
            lark = input_grammar(part.kind, part.value, *calls, self._matches_something)
            return {"lark_grammar": lark}, {}
        if calls.notation == JSON:
            return self._grammar(part), {}
        schema = enforceable_schema(part.value, self._is_unsatisfiable)
        options = self._layout(None) | _ESCAPES
        arguments = ArgumentsGrammar(schema, *calls, options, self._matches_something)
        return {"lark_grammar": arguments.lark}, arguments.types

    def _grammar(self, part: Constraint) -> dict[str, Any]:
        if part.kind == "json":
            layout = self._layout(part.whitespace_pattern)
            schema = enforceable_schema(part.value, self._is_unsatisfiable)
            return {"json_schema": schema | {"x-guidance": layout | _ESCAPES}}
        if part.kind == "regex":
            lark = f"start: /{Regex(part.value).text or '(?:)'}/"
        elif part.kind == "choice":
            lark = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, part.value))}"
        elif is_gbnf(part.value):
            lark = translate_gbnf(part.value)
        else:
            lark = translate_lark(part.value, self._matches_something)
        return {"lark_grammar": lark}

    def _layout(self, whitespace: str | None) -> dict[str, Any]:
        if whitespace is None:
            return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        if not whitespace:
            return {"whitespace_flexible": False}
        pattern = Regex(whitespace).text
        if self._matches_something(rf"/{pattern}/ & ~/[ \t\r\n]*/"):
            raise ValueError("whitespace_pattern may match only spaces, tabs and line ends")
        return {"whitespace_pattern": pattern}

    def _matches_something(self, terminal: str) -> bool:
        return self._fault({"lark_grammar": f"start: T\nT: {terminal}"}) != _EMPTY

    def _is_unsatisfiable(self, schema: Any) -> bool:
        return self._fault({"json_schema": schema}).startswith(("Unsatisfiable", _EMPTY))

    def _fault(self, *grammars: dict[str, Any]) -> str:
        text = re.sub(r"<\[\d+\]>", _STAND_IN, json.dumps({"grammars": grammars}))
        matcher = LLMatcher(self._bytes, text, log_level=0)
        matcher.compute_bitmask()
        error = matcher.get_error().partition("<state>")[0]
        if error.startswith("NoExtension"):
            return _EMPTY
        # The rest quotes the translation, which the user has never seen.
        return " ".join(re.split(r"\n\s*(?:while processing|\d+ \|)", error)[0].split())

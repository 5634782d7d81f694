"""Lark grammars, read by lark itself and written out in llguidance's dialect.

llguidance reads most Lark as it stands, but refuses templates and priorities, takes `.*?` for `.*`
and repeats `%ignore` without bound. Rules are taken before lark expands them, since that step
doubles in cost with each optional item.
"""

import re
from collections.abc import Callable, Container
from graphlib import CycleError, TopologicalSorter
from typing import Any

from lark import Tree, load_grammar
from lark.exceptions import LarkError
from lark.lexer import Pattern, PatternStr, TerminalDef

from engine.grammar.limits import MAX_PADDING
from engine.grammar.regex import Regex, literal
from engine.text.formats import json_text

_LIBRARIES = ("common.lark", "python.lark", "unicode.lark")
# How lark's own libraries, and those who copy them, say "up to a quote that is not escaped".
_STRING_BODY = re.compile(r"(?:\(\?!(?:\"\"|'')\))?" + re.escape(r".*?(?<!\\)(\\\\)*?") + "([\"'])")

_PLAIN_STRING_BODY = r"(?:[^\1\\\\\\n]|\\\\.)*\1"  # The same without lookaround. \1 is the quote.


def translate_lark(text: str, matches_something: Callable[[str], bool]) -> str:
    """The same language for llguidance; `matches_something` judges one terminal's definition."""
    _, lines = _translate(text, matches_something, embedded=False, escaped=False)
    return "\n".join(lines)


def embedded_lark(
    text: str, matches_something: Callable[[str], bool], *, escaped: bool
) -> tuple[str, list[str]]:
    """The start symbol and the definitions, for use inside another grammar.

    The symbol is a terminal unless the grammar is recursive. `escaped` is as for `Regex`.
    """
    return _translate(text, matches_something, embedded=True, escaped=escaped)


def _translate(
    text: str, matches_something: Callable[[str], bool], *, embedded: bool, escaped: bool
) -> tuple[str, list[str]]:
    try:
        rules, patterns, ignored = _load(text)
    except LarkError as error:
        raise ValueError(f"the Lark grammar is malformed: {str(error).strip()}") from None

    def terminal(name: str) -> str:
        return _terminal(patterns[name], escaped)

    ignorable = " | ".join(f"({terminal(name)})" for name in ignored)
    # lark's ignored text would swallow the start of these, so none may come before them.
    unpadded = {
        name
        for name in _terminals_in(rules) & patterns.keys()
        if ignored and matches_something(f"({terminal(name)}) & (({ignorable}) /(?s:.*)/)")
    }
    pads_each = bool(ignored) and (embedded or bool(unpadded))  # In place of `%ignore`.
    prefix = "R" if embedded and not _is_recursive(rules) else "r"
    start = f"{prefix}0" if embedded else "start"
    writer = _RuleWriter(start, prefix, padded=_terminals_in(rules) - unpadded if pads_each else ())

    lines = []
    for name in writer.used:  # Writing a rule adds the symbols that it uses.
        if name in rules:
            body = writer.write(rules[name])
        elif name in patterns:
            body = terminal(name)
            if not body.startswith('"') and not matches_something(body):
                raise ValueError(f"no text matches the terminal {name}")
        else:
            raise ValueError(f"the Lark grammar has no definition of {name}")
        lines.append(f"{writer.names[name]}: {body}")
    _check_rules_end({name: rules[name] for name in writer.used if name in rules})
    if ignored:
        space = Regex(r"\s", escaped=True).text if escaped else r"\s"
        padding = f"/(?s:.*){space}{{{MAX_PADDING + 1}}}(?s:.*)/"
        lines.append(f"IGNORED: ({ignorable})+ & ~{padding}")
    if ignored and not pads_each:
        lines = ['%llguidance {"ignore_once": true}', *lines, "%ignore IGNORED"]
    return start, lines


class _RuleWriter:
    """Writes the bodies of rules, and gives each symbol a name that llguidance can read."""

    def __init__(self, start: str, rule_prefix: str, *, padded: Container[str]) -> None:
        self.names = {"start": start}
        self.used = ["start"]
        self._rule_prefix = rule_prefix
        self._padded = padded  # The terminals that ignored text may come before.

    def write(self, node: Any) -> str:
        if not isinstance(node, Tree):
            return self._symbol(node)
        first, *rest = node.children or [None]
        match node.data:
            case "expansions":
                return f"({' | '.join(map(self.write, node.children))})"
            case "expansion":
                return " ".join(map(self.write, node.children)) or '""'
            case "maybe":
                return f"({self.write(first)})?"
            case "expr" if rest[0] == "~":
                return f"({self.write(first)}){{{rest[1]},{rest[-1]}}}"
            case "expr":
                return f"({self.write(first)}){rest[0]}"
        return self.write(first)  # An alias only names a branch of the parse tree.

    def _symbol(self, symbol: Any) -> str:
        if symbol.name not in self.names:
            prefix = "T" if symbol.is_term else self._rule_prefix
            self.names[symbol.name] = f"{prefix}{len(self.names)}"
            self.used.append(symbol.name)
        name = self.names[symbol.name]
        return f"(IGNORED? {name})" if symbol.name in self._padded else name


def _load(text: str) -> tuple[dict[str, Tree], dict[str, Pattern], list[str]]:
    grammar, _ = load_grammar.load_grammar(
        text, "<grammar>", [_import_library], global_keep_all_tokens=False
    )
    to_pattern = load_grammar.PrepareLiterals() * load_grammar.TerminalTreeToPattern()
    copy = load_grammar.nr_deepcopy_tree  # Terminals share subtrees, and these work in place.
    terminals = [
        TerminalDef(name, to_pattern.transform(copy(tree)))
        for name, (tree, _) in grammar.term_defs
        if tree is not None
    ]
    to_symbols = (
        load_grammar.PrepareLiterals()
        * load_grammar.ValidateSymbols()
        * load_grammar.PrepareAnonTerminals(terminals)
        * load_grammar.ApplyTemplates(grammar.rule_defs)  # Appends to the list being read.
    )
    rules = {
        str(name): to_symbols.transform(tree)
        for name, parameters, tree, _ in grammar.rule_defs
        if tree is not None and not parameters
    }
    return rules, {str(terminal.name): terminal.pattern for terminal in terminals}, grammar.ignore


def _terminals_in(rules: dict[str, Tree]) -> set[str]:
    leaves = (leaf for tree in rules.values() for leaf in tree.scan_values(bool))
    return {leaf.name for leaf in leaves if getattr(leaf, "is_term", False)}


def _import_library(base: Any, path: str) -> Any:
    """lark asks this loader first, and an error from it keeps lark from trying the file system."""
    if base is not None or path not in _LIBRARIES:
        raise ValueError(f"%import reads no files, only common, python and unicode; got {path:.80}")
    return load_grammar.stdlib_loader(None, path)


def _is_recursive(rules: dict[str, Tree]) -> bool:
    uses = {
        name: {getattr(leaf, "name", None) for leaf in t.scan_values(bool)}
        for name, t in rules.items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def _terminal(pattern: Pattern, escaped: bool) -> str:
    if isinstance(pattern, PatternStr) and not pattern.flags:
        return literal(json_text(pattern.value)[1:-1] if escaped else pattern.value)
    regex = Regex(_STRING_BODY.sub(_PLAIN_STRING_BODY, pattern.to_regexp()), escaped=escaped)
    body = f"/{regex.text}/"
    # A lazy terminal ends at its first match, so no match may be the start of another.
    return f"{body} & ~({body} /(?s:.+)/)" if regex.is_lazy else body


def _check_rules_end(rules: dict[str, Tree]) -> None:
    endless = dict(reversed(rules.items()))  # Leaves first, so that few rounds are needed.

    def ends(node: Any) -> bool:
        if not isinstance(node, Tree):
            return node.name not in endless
        if node.data == "expansions":
            return any(map(ends, node.children))
        if node.data == "expansion":
            return all(map(ends, node.children))
        first, *rest = node.children
        optional = node.data == "expr" and (rest[0] in ("?", "*") or rest[1:2] == ["0"])
        return optional or node.data == "maybe" or ends(first)

    while endless:
        before = len(endless)
        for name in list(endless):
            if ends(endless[name]):
                del endless[name]
        if len(endless) == before:
            raise ValueError(f"no text matches the rule {next(iter(endless))}: it never ends")

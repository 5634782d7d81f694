"""The grammar of a custom tool's call: free text, written as a function's one string argument."""

from collections.abc import Callable, Mapping

from engine.grammar.builder import LarkBuilder, without
from engine.grammar.lark import embedded_lark
from engine.grammar.regex import Regex
from engine.text.formats import Notation


def input_grammar(
    syntax: str,
    definition: str,
    notation: Notation,
    control_ids: Mapping[str, int],
    matches_something: Callable[[str], bool],
) -> str:
    """`syntax` is "regex" or "grammar". In JSON, the grammar holds for the text once unescaped."""
    lark = LarkBuilder(control_ids)
    before, end, after = notation.around_input
    escaped = notation.quote == '"'
    if syntax == "regex":
        start = lark.terminal(f"/{Regex(definition, escaped=escaped).text or '(?:)'}/")
    else:
        start, lines = embedded_lark(definition, matches_something, escaped=escaped)
        lark.lines += lines
    if start.islower():  # A recursive grammar is a rule, and can't be one lexeme with its end.
        body = f"{start} {lark.text(end)}"
    else:
        value = start if escaped else lark.terminal(f"{start} & {without(end)}")
        body = lark.text(f"$value{end}", value=value)
    return "\n".join([f"start: {lark.text(before)} {body} {lark.text(after)}", *lark.lines])

"""Cuts a grammar over characters into lexemes that llguidance's greedy lexer can't get wrong.

The lexer ends a lexeme only when no lexeme in play can take the next character, and never goes
back. Lexemes of one character are therefore always right, but they cost a step of the Earley
parser for each byte of each token in a mask. So every lexeme starts as large as it can be, and is
split only if it could take a character where another could end before it.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from engine.grammar.expressions import (
    NOTHING,
    Chars,
    Concat,
    Either,
    Expression,
    Reference,
    Repeat,
    Rules,
    concat,
    either,
    references,
    repeat,
)

# Steps of the search for overruns, about a second's worth. Past it, lexemes are single characters.
_PATIENCE = 1_500_000


@dataclass(eq=False)
class _Node:
    """One place in a rule of the parser: a lexeme, a reference, or a combination of `parts`."""

    expression: Expression
    is_lexeme: bool
    parts: list[_Node] = field(default_factory=list)


def write_lark(rules: Rules, root: str) -> str:
    """llguidance's Lark for the language of `root`."""
    regular = _regular(rules)
    if root in regular:  # The common case: one lexeme, which nothing follows.
        return _Writer(rules).grammar({root: _Node(Reference(root), is_lexeme=True)}, root)
    rules = dict(rules)
    for name in [name for name in rules if name not in regular]:
        text, nested = _apart(rules[name], regular)
        if text != NOTHING:  # So that a loop can take the text in without copying the rest.
            rules[name] = either([text, Reference(f"{name} nested")])
            rules[f"{name} nested"] = nested
    cut = _Cut(rules, regular)
    try:
        patience = _Patience()
        while overruns := _Automaton(cut.bodies, rules, root, patience).overruns():
            for node in overruns:
                cut.split(node)
    except _TooLarge:
        cut = _Cut(rules, regular=None)
    return _Writer(rules).grammar(cut.bodies, root)


def _regular(rules: Rules) -> set[str]:
    """The rules that reach no recursion."""
    regular: set[str] = set()
    needs = {name: set(references(body)) for name, body in reversed(rules.items())}
    while True:
        for name, needed in needs.items():
            if needed <= regular:
                regular.add(name)
        if regular.isdisjoint(needs):
            return regular
        needs = {name: needed for name, needed in needs.items() if name not in regular}


def _apart(expression: Expression, regular: set[str]) -> tuple[Expression, Expression]:
    """Its options that reach no recursion, and the others."""
    text: list[Expression] = []
    nested: list[Expression] = []
    for option in expression.items if isinstance(expression, Either) else [expression]:
        (text if regular.issuperset(references(option)) else nested).append(option)
    return either(text), either(nested)


class _Cut:
    """The parser's rules. With `regular` None, every lexeme is one character."""

    def __init__(self, rules: Rules, regular: set[str] | None) -> None:
        self._rules = rules
        self._regular = regular
        self.bodies = {
            name: self._node(body) for name, body in rules.items() if name not in (regular or ())
        }

    def split(self, node: _Node) -> None:
        """Make a lexeme's own parts the lexemes."""
        while isinstance(node.expression, Reference):
            node.expression = self._rules[node.expression.name]
        node.is_lexeme = False
        node.parts = [_Node(part, is_lexeme=True) for part in _parts(node.expression)]

    def _node(self, expression: Expression) -> _Node:
        if self._fits_lexeme(expression):
            return _Node(expression, is_lexeme=True)
        if self._regular is not None and isinstance(expression, Repeat):
            expression = self._with_runs(expression)
        parts = list(_parts(expression))
        if self._regular is not None and isinstance(expression, Concat):
            runs = [(fits, list(run)) for fits, run in groupby(parts, self._fits_lexeme)]
            parts = [part for fits, run in runs for part in ([concat(run)] if fits else run)]
        elif self._regular is not None and isinstance(expression, Either):
            text, nested = _apart(expression, self._regular)
            parts = parts if text == NOTHING else [text, nested]
        return _Node(expression, is_lexeme=False, parts=[self._node(part) for part in parts])

    def _with_runs(self, loop: Repeat) -> Expression:
        """`(text | nested)*` as `text* (nested text*)*`, so that a run of text is one lexeme."""
        item = self._rules[loop.item.name] if isinstance(loop.item, Reference) else loop.item
        text, nested = _apart(item, self._regular or set())
        if loop.least > 1 or loop.most is not None or text == NOTHING:
            return loop
        run = repeat(text, 0, None)
        mixed = concat([run, repeat(concat([nested, run]), loop.least, None)])
        return either([repeat(text, 1, None), mixed]) if loop.least else mixed

    def _fits_lexeme(self, expression: Expression) -> bool:
        if self._regular is None:
            return isinstance(expression, Chars)
        return self._regular.issuperset(references(expression))


def _parts(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Concat(items) | Either(items):
            return items
        case Repeat(item):
            return (item,)
    return ()


class _TooLarge(Exception):
    pass


class _Patience:
    def __init__(self) -> None:
        self._left = _PATIENCE

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise _TooLarge


@dataclass(eq=False, slots=True)
class _State:
    """A state of `_Automaton`. One with `takes` moves on by reading one of those characters."""

    following: list[_State] = field(default_factory=list)
    takes: Chars | None = None
    lexeme: _Node | None = None  # None between lexemes.


class _Automaton:
    """An NFA for more than the language: counts are loops, and a rule returns to any caller.

    So it may see an overrun that can't happen, which costs speed, but it misses none.
    """

    def __init__(
        self, bodies: dict[str, _Node], rules: Rules, root: str, patience: _Patience
    ) -> None:
        self._rules = rules
        self._patience = patience
        self._classes: set[Chars] = set()
        self._ends = {name: (_State(), _State()) for name in bodies}
        self._start = self._ends[root][0]
        for name, body in bodies.items():
            entrance, way_out = self._ends[name]
            entrance.following.append(self._build(body, way_out, lexeme=None))

    def overruns(self) -> set[_Node]:
        """The lexemes that may take a character which could also begin the next lexeme."""
        letters = self._alphabet()
        found = set()
        waiting = [frozenset([self._start])]
        seen = set(waiting)
        for states in waiting:
            within, beginning = self._ready(states)
            next_letters = {letter for s in beginning if s.takes for letter in letters[s.takes]}
            moves: dict[int, list[_State]] = defaultdict(list)
            for state in (*within, *beginning):
                assert state.takes is not None
                self._patience.spend(len(letters[state.takes]))
                if state in within and not next_letters.isdisjoint(letters[state.takes]):
                    assert state.lexeme is not None
                    found.add(state.lexeme)
                for letter in letters[state.takes]:
                    moves[letter] += state.following
            for target in set(map(frozenset, moves.values())) - seen:
                seen.add(target)
                waiting.append(target)
        return found

    def _ready(self, states: Iterable[_State]) -> tuple[set[_State], set[_State]]:
        """What can read next: without leaving its lexeme, and at the beginning of one."""
        within: set[_State] = set()
        beginning: set[_State] = set()
        waiting = [(state, False) for state in states]
        seen = set()
        for state, has_left in waiting:
            has_left = has_left or state.lexeme is None
            if state.takes is not None:
                (beginning if has_left else within).add(state)
            elif (state, has_left) not in seen:
                seen.add((state, has_left))
                waiting += [(target, has_left) for target in state.following]
        self._patience.spend(len(waiting))
        return within, beginning

    def _alphabet(self) -> dict[Chars, list[int]]:
        """Each class as letters, where a letter stands for characters that no class tells apart."""
        edges = sorted(
            {e for c in self._classes for low, high in c.ranges for e in (low, high + 1)}
        )
        letters: dict[Chars, list[int]] = defaultdict(list)
        for each in self._classes:
            for low, high in each.ranges:
                letters[each] += range(bisect_left(edges, low), bisect_left(edges, high + 1))
            self._patience.spend(len(letters[each]))
        return letters

    def _build(self, node: _Node, after: _State, lexeme: _Node | None) -> _State:
        """The state that begins `node`, which then goes on to `after`."""
        self._patience.spend(2)
        expression = node.expression
        if node.is_lexeme and lexeme is None:
            return _State([self._build(node, _State([after]), lexeme=node)])
        parts = node.parts
        if lexeme is not None:
            parts = [_Node(part, is_lexeme=True) for part in _parts(expression)]
        match expression:
            case Chars():
                self._classes.add(expression)
                return _State([after], expression, lexeme)
            case Reference(name) if lexeme is not None:
                return self._build(_Node(self._rules[name], is_lexeme=True), after, lexeme)
            case Reference(name):
                entrance, way_out = self._ends[name]
                way_out.following.append(after)
                return entrance
            case Either():
                return _State([self._build(part, after, lexeme) for part in parts], lexeme=lexeme)
            case Repeat(_, least, most):
                again = _State([after], lexeme=lexeme)
                first = self._build(parts[0], again, lexeme)
                again.following += [] if most == 1 else [first]
                return first if least else _State([first, after], lexeme=lexeme)
        for part in reversed(parts):
            after = self._build(part, after, lexeme)
        return after


class _Writer:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._terminals: dict[str, str] = {}  # By definition.
        self._named: dict[str, str] = {}  # The terminal of each rule that a lexeme refers to.

    def grammar(self, bodies: dict[str, _Node], root: str) -> str:
        lines = [f"start: r{self._numbers[root]}"]
        lines += [f"r{self._numbers[name]}: {self._rule(body)}" for name, body in bodies.items()]
        lines += [f"{name}: {definition}" for definition, name in self._terminals.items()]
        return "\n".join(lines)

    def _rule(self, node: _Node) -> str:
        if node.is_lexeme:
            return self._terminal(node.expression)
        if isinstance(node.expression, Reference):
            return f"r{self._numbers[node.expression.name]}"
        return _combined(node.expression, map(self._rule, node.parts))

    def _terminal(self, expression: Expression) -> str:
        definition = self._pattern(expression)
        return self._terminals.setdefault(definition, f"T{len(self._terminals)}")

    def _pattern(self, expression: Expression) -> str:
        match expression:
            case Reference(name):
                if name not in self._named:
                    self._named[name] = self._terminal(self._rules[name])
                return self._named[name]
            case Chars():
                return f"/{_class(expression)}/"
            case Concat(items) if items and all(isinstance(item, Chars) for item in items):
                return f"/{''.join(_class(item) for item in items if isinstance(item, Chars))}/"
        return _combined(expression, map(self._pattern, _parts(expression)))


def _combined(expression: Expression, parts: Iterator[str]) -> str:
    if isinstance(expression, Repeat):
        most = "" if expression.most is None else expression.most
        return f"({next(parts)}){{{expression.least},{most}}}"
    if isinstance(expression, Either):
        return f"({' | '.join(parts)})"
    return " ".join(parts) or '""'


def _class(characters: Chars) -> str:
    ranges = (f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in characters.ranges)
    return f"[{''.join(ranges)}]"

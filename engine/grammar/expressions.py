"""The expressions of a grammar over characters, and the rewrites that keep its language."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

_TEXT = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # Surrogates are no characters of UTF-8 text.


@dataclass(frozen=True)
class Chars:
    """One character."""

    ranges: tuple[tuple[int, int], ...]  # Of code points: inclusive, sorted and apart.


@dataclass(frozen=True)
class Concat:
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Either:
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Repeat:
    item: Expression
    least: int
    most: int | None


@dataclass(frozen=True)
class Reference:
    name: str


Expression = Chars | Concat | Either | Repeat | Reference
Rules = dict[str, Expression]
EMPTY = Concat(())
NOTHING = Either(())  # No text matches it.


def chars(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> Expression:
    edges = [-1]  # The last code point outside, then the last inside, and so on.
    for low, high in sorted(ranges):
        if len(edges) > 1 and low <= edges[-1] + 1:
            edges[-1] = max(edges[-1], high)
        else:
            edges += [low - 1, high]
    edges = [*edges, _TEXT[-1][1]] if negated else edges[1:]
    clipped = (
        (max(before + 1, start), min(last, end))
        for before, last in zip(edges[::2], edges[1::2], strict=True)
        for start, end in _TEXT
    )
    kept = tuple((low, high) for low, high in clipped if low <= high)
    return Chars(kept) if kept else NOTHING


def concat(items: Iterable[Expression]) -> Expression:
    kept = tuple(item for item in items if item != EMPTY)
    if NOTHING in kept:
        return NOTHING
    return kept[0] if len(kept) == 1 else Concat(kept)


def either(items: Iterable[Expression]) -> Expression:
    kept = tuple(item for item in items if item != NOTHING)
    return kept[0] if len(kept) == 1 else Either(kept)


def repeat(item: Expression, least: int, most: int | None) -> Expression:
    if item == NOTHING:
        return NOTHING if least else EMPTY
    return EMPTY if item == EMPTY or most == 0 else Repeat(item, least, most)


def references(expression: Expression) -> Iterator[str]:
    match expression:
        case Reference(name):
            yield name
        case Repeat(item):
            yield from references(item)
        case Concat(items) | Either(items):
            for item in items:
                yield from references(item)


def simplified(rules: Rules, root: str) -> Rules:
    """The rules that `root` can use, with loops in place of recursion at either end of a rule."""
    ending: set[str] = set()
    endless = dict(reversed(rules.items()))  # Leaves first, so that few rounds are needed.
    while True:
        for name, body in list(endless.items()):
            if _pruned(body, ending.__contains__) != NOTHING:
                ending.add(name)
        if ending.isdisjoint(endless):
            break
        endless = {name: body for name, body in endless.items() if name not in ending}
    used: Rules = {}
    waiting = [root]
    for name in waiting:
        if name not in used:
            used[name] = _as_loop(name, _pruned(rules[name], ending.__contains__))
            waiting += references(used[name])
    return used


def _pruned(expression: Expression, ends: Callable[[str], bool]) -> Expression:
    """Without the ways that lead into a rule that never ends."""
    match expression:
        case Reference(name) if not ends(name):
            return NOTHING
        case Repeat(item, least, most):
            return repeat(_pruned(item, ends), least, most)
        case Concat(items):
            return concat(_pruned(item, ends) for item in items)
        case Either(items):
            return either(_pruned(item, ends) for item in items)
    return expression


def _as_loop(name: str, body: Expression) -> Expression:
    """`r ::= a r | r b | c` is `a* c b*`."""
    itself = Reference(name)
    before: list[Expression] = []
    after: list[Expression] = []
    middle: list[Expression] = []
    for option in _options(body):
        items = option.items if isinstance(option, Concat) else (option,)
        if items[-1:] == (itself,):
            before.append(concat(items[:-1]))
        elif items[-1:] == (Repeat(itself, 0, 1),):
            before.append(concat(items[:-1]))
            middle.append(before[-1])
        elif items[:1] == (itself,):
            after.append(concat(items[1:]))
        else:
            middle.append(option)
    if not before and not after:
        return body
    return concat([repeat(either(before), 0, None), either(middle), repeat(either(after), 0, None)])


def _options(expression: Expression) -> list[Expression]:
    match expression:
        case Either(items):
            return [option for item in items for option in _options(item)]
        case Repeat(item, 0, 1):
            return [EMPTY, *_options(item)]
    return [expression]

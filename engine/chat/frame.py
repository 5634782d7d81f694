"""The llguidance Lark around a reply's constraints: thinking, free text and calls' framing."""

import re
from collections.abc import Sequence

from engine.chat.shape import ReplyShape, Start
from engine.grammar.builder import ANYTHING, LarkBuilder
from engine.grammar.regex import literal
from engine.text.formats import ID, CallFormat

_JSON_LEXEMES = re.compile(r'("[^"]*"|: |, )')


class Frame:
    """A reply's grammar. It refers to `@output`, and to tools' arguments as `@tool0` and so on.

    Two facts shape it. The parser reads text, and can't tell a marker's control token from the
    marker spelled out, so the grammar must take both for the marker. And llguidance's lexer is
    greedy and never goes back, so fixed text is cut where the alternatives beside it are.
    """

    def __init__(self, shape: ReplyShape, *, several: bool, output: bool) -> None:
        """With `output`, a constrained answer may stand in place of calls."""
        self._shape = shape
        self._several = several
        self._lark = LarkBuilder(shape.markers)
        thought = shape.thought
        answer = self._messages(output) if thought.answers else self._answer(output)
        start = "answer"
        if shape.start in (Start.THINKING, Start.MAY_THINK):
            start = f"{self._until(ANYTHING, thought.closing)} {literal(thought.gap)} answer"
        if shape.start is Start.MAY_THINK:
            start = f"{self._lark.any_of(thought.openings)} {start} | answer"
        self.lark = "\n".join([f"start: {start}", f"answer: {answer}", *self._lark.lines])

    def _answer(self, output: bool) -> str:
        shape = self._shape
        form = shape.form
        if not shape.free_text:
            calls = (
                [self._calls(form, form.openings, like_json=True)] if form and shape.tools else []
            )
            return " | ".join(["@output"] * output + calls)
        starts = list(shape.thought.openings)
        banned = []
        if form and form.marker is None:
            starts += [o + form.headers[0].partition(' "$name')[0] for o in form.openings]
        elif form and form.marker and not shape.tools:
            banned.append(f"({ANYTHING} {literal(form.marker)} {ANYTHING})")
        # The space is one that SentencePiece drops from the start of a reply.
        banned += [f'(" "? {literal(start)} {ANYTHING})' for start in starts]
        text = self._lark.terminal(ANYTHING + "".join(f" & ~{ban}" for ban in banned))
        if form is None or not shape.tools:
            return f"{text}?"
        if form.marker is None:
            return f"{text}? | {self._calls(form, form.openings)}"
        rests = [o.removeprefix(form.marker) for o in form.openings if o.startswith(form.marker)]
        return f"{text}? | {self._until(text, form.marker)} {self._calls(form, rests)}"

    def _messages(self, output: bool) -> str:
        shape = self._shape
        form = shape.form
        opening = self._lark.any_of(shape.thought.answers)
        first = "" if shape.start is Start.IN_TEXT else opening
        calls = [self._calls(form, form.openings)] if form and shape.tools else []
        ended = self._until(ANYTHING, shape.thought.closing)
        if shape.free_text:
            text = f"({self._lark.terminal(ANYTHING)}? | {ended} later)"
            self._lark.lines.append(f"later: {' | '.join([f'{opening} {text}', *calls])}")
            return "later" if first else text
        if not first:
            calls = [f"{self._lark.text(shape.thought.closing)} {call}" for call in calls]
        return " | ".join([f"{first} @output"] * output + calls)

    def _calls(self, form: CallFormat, openings: Sequence[str], like_json: bool = False) -> str:
        lark = self._lark
        id = f"/{ID}/"

        def call(leads: Sequence[str], like_json: bool) -> str:
            starts = [lead + header for lead in leads for header in form.headers]
            cut = [_JSON_LEXEMES.split(start) if like_json else [start] for start in starts]
            options = (
                " ".join(lark.text(piece, name=literal(name), id=id) for piece in pieces if piece)
                + f" @tool{index}"
                for index, name in enumerate(self._shape.tools)
                for pieces in cut
            )
            return f"({' | '.join(options)}) {lark.any_of(form.footers, id=id)}"

        first = call(openings, like_json and form.marker is None)
        more = ""
        if self._several and form.separator is not None:
            more = f"({call([form.separator], like_json=False)})*"
        return f"{first} {more} {lark.any_of(form.closings)}"

    def _until(self, text: str, marker: str) -> str:
        """Text that ends with the first `marker`."""
        rule = f"until{len(self._lark.lines)}"
        self._lark.lines.append(f"{rule}[lazy]: {text} {literal(marker)}")
        if not self._lark.has_control(marker):
            return rule
        return f"({rule} | {self._lark.terminal(text)}? {self._lark.text(marker)})"

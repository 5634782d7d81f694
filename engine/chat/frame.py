"""The llguidance Lark around a reply's constraints: thinking, free text and calls' framing."""

import re
from collections.abc import Sequence

from engine.grammar.regex import Regex, literal
from engine.text.reasoning import END_THINK, GAP, THINK, Thinking
from engine.text.tool_calls import CallFormat

_ANYTHING = "/(?s:.*)/"
_JSON_LEXEMES = re.compile(r'("[^"]*"|: |, )')


class Frame:
    """Collects rules. Each method adds some, and returns an expression for what it describes.

    Two facts shape them. The parser reads text, and can't tell a marker's control token from the
    marker spelled out, so the grammar must take both for the marker. And llguidance's lexer is
    greedy and never goes back, so fixed text is cut where the alternatives beside it are.
    """

    def __init__(self, control_ids: dict[str, int]) -> None:
        self.used: set[str] = set()  # The markers that appear as control tokens.
        self._ids = control_ids
        self._rules: list[str] = []

    def calls(self, form: CallFormat, names: Sequence[str], several: bool) -> str:
        """Calls of `names`, whose arguments are the grammars `tool0`, `tool1` and so on."""
        return self._calls(form, form.openings, names, several, like_json=True)

    def text_or_calls(self, form: CallFormat, names: Sequence[str], several: bool) -> str:
        """Free text, which gives way to calls once one opens. Without `names`, none can open."""
        banned = [f"{_regex(THINK)} {_ANYTHING}"]
        openings = form.openings
        before = ""
        if form.marker is None:
            lead = form.header.partition(' "%s')[0]
            banned += [f"{_regex(opening + lead)} {_ANYTHING}" for opening in openings]
        elif names:
            openings = tuple(opening.removeprefix(form.marker) for opening in openings)
            before = self._until("TEXT", form.marker)
        else:
            banned.append(f"{_ANYTHING} {_regex(form.marker)} {_ANYTHING}")
        self._rules.append(f"TEXT: {_ANYTHING}" + "".join(f" & ~({ban})" for ban in banned))
        if not names:
            return "TEXT?"
        return f"TEXT? | {before} {self._calls(form, openings, names, several, like_json=False)}"

    def reply(self, thinking: Thinking, answers: Sequence[str]) -> str:
        """The whole grammar: thinking if there may be any, then one of `answers`."""
        start = "answer"
        if thinking is not Thinking.NEVER:
            self._rules.append(f"THOUGHT: {_ANYTHING}")
            start = f"{self._until('THOUGHT', END_THINK)} {literal(GAP)} answer"
        if thinking is Thinking.MAYBE:
            start = f"{self._text(THINK)} {start} | answer"
        return "\n".join([f"start: {start}", f"answer: {' | '.join(answers)}", *self._rules])

    def _calls(
        self,
        form: CallFormat,
        openings: Sequence[str],
        names: Sequence[str],
        several: bool,
        like_json: bool,
    ) -> str:
        def call(leads: Sequence[str], like_json: bool) -> str:
            options = (
                f"{self._text(lead + form.header % name, like_json)} @tool{index}"
                for lead in leads
                for index, name in enumerate(names)
            )
            return f"({' | '.join(options)}) {self._text(form.footer)}"

        first = call(openings, like_json and form.marker is None)
        more = f"({self._text(form.separator)} {call([''], like_json=False)})*" if several else ""
        return f"{first} {more} {self._text(form.closing)}"

    def _until(self, text: str, marker: str) -> str:
        rule = f"{text.lower()}_and_marker"
        self._rules.append(f"{rule}[lazy]: {text} {literal(marker)}")
        return f"({rule} | {text}? {self._text(marker)})" if marker in self._ids else rule

    def _text(self, text: str, like_json: bool = False) -> str:
        """Fixed text, in which each marker is its control token if the tokenizer has one."""
        pieces = re.split(f"({'|'.join(map(re.escape, self._ids)) or '(?!)'})", text)
        self.used.update(pieces[1::2])
        if like_json:
            pieces = [lexeme for piece in pieces for lexeme in _JSON_LEXEMES.split(piece)]
        spelled = [f"<[{self._ids[p]}]>" if p in self._ids else literal(p) for p in pieces if p]
        return " ".join(spelled) or '""'


def _regex(text: str) -> str:
    return f"/{Regex(re.escape(text)).text}/"

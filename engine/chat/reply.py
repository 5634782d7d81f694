"""Plans a chat reply (thinking, then an answer or tool calls): its grammar and its parser."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.chat.frame import Frame
from engine.chat.parser import ReplyParser
from engine.chat.shape import ReplyShape, Start, ToolShape, find_start
from engine.chat.tools import name_of, read_tools
from engine.errors import RequestError, StartupError
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.constraint import Calls, Constraint, read_constraint
from engine.grammar.vocabulary import control_tokens
from engine.params import check_thinking_budget
from engine.protocol.messages import ThoughtBudget
from engine.text import history
from engine.text.chat import plain_conversation
from engine.text.dialect import Dialect
from engine.text.formats import ALIASES, ALL_TEXTS, FORMATS, THINK, CallFormat, texts_of
from engine.text.tokenizer import Tokenizer

_THINKS = (Start.MAY_THINK, Start.THINKING)


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    """How to run one chat request, and how to read each of its choices."""

    shape: ReplyShape
    grammar: str | None = None
    kept_tokens: frozenset[int]  # Markers that the parser needs, and that decoding would drop.
    thought_budget: ThoughtBudget | None
    unenforced: tuple[str, ...] = ()  # Each as "tool: keyword".

    @property
    def opens_text(self) -> bool:
        """Whether the first word loses the space that SentencePiece writes before it."""
        return self.shape.free_text and self.shape.start is not Start.IN_TEXT

    def parser(self, key: str = "") -> ReplyParser:
        """A parser for one choice. `key` decides the calls' ids, so a replay has the same."""
        return ReplyParser(self.shape, key)


class ReplyPlanner:
    """Plans the chat replies of one model. Thread-safe."""

    def __init__(
        self, tokenizer: Tokenizer, grammars: GrammarCompiler, tool_call_parser: str | None = None
    ) -> None:
        if tool_call_parser not in (None, *FORMATS, *ALIASES):
            raise StartupError(
                f"tool_call_parser must be one of {', '.join(FORMATS)}; got {tool_call_parser!r}"
            )
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._parser = tool_call_parser and ALIASES.get(tool_call_parser, tool_call_parser)
        controls = control_tokens(json.loads(tokenizer.json))
        self._controls = {text: token for text, token in controls.items() if text in ALL_TEXTS}

    def prepare(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        chat_template: str | None = None,
    ) -> list[Any]:
        """The messages to render. What the template knows nothing of is written in as text."""
        dialect = self._tokenizer.dialect(chat_template)
        conversation = plain_conversation(messages)
        if not tools and not any("tool_calls" in m or m["role"] == "tool" for m in conversation):
            return conversation
        form = self._call_format(dialect) or FORMATS["hermes"]
        if dialect.tools_variable:
            is_lost = dialect.ignores_calls
            return history.with_calls_as_text(conversation, form) if is_lost else conversation
        if not dialect.writes_calls:
            conversation = history.with_calls_as_text(conversation, form)
            conversation = history.with_results_as_text(conversation)
        callable_tools, _ = read_tools(tools, tool_choice)
        if shown := [history.as_function(t) for t in tools or () if name_of(t) in callable_tools]:
            return history.with_tools_described(conversation, shown, form)
        return conversation

    def plan(
        self,
        prompt: str,
        tools: Sequence[Any] | None = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool | None = None,
        structured_outputs: Any = None,
        *,
        continued: str = "",
        stop_ids: Sequence[int] = (),
        thinking_token_budget: int | None = None,
        chat_template: str | None = None,
        start: Start | None = None,
    ) -> ReplyPlan:
        """The plan for a rendered `prompt`, which may end with a reply to be `continued`.

        `start` overrides what the prompt says. Blocks if there are tools, a constraint or a budget.
        """
        dialect = self._tokenizer.dialect(chat_template)
        arguments, choice = read_tools(tools, tool_choice)
        output = None if structured_outputs is None else read_constraint(structured_outputs)
        must_call = choice in ("required", "named")
        free_text = not must_call and output is None
        form = self._format_for(dialect, choice) if tools else None
        thought = dialect.thought_format
        # A constraint leaves room for thinking only if the model is made for it.
        start = start or find_start(thought, prompt, continued, dialect.knows_thinking or free_text)
        if start is Start.BEFORE_GAP and not free_text:
            start = Start.BEFORE_ANSWER
        texts = texts_of(thought, form) if form else texts_of(thought)
        shape = ReplyShape(
            thought=thought,
            start=start,
            form=form,
            tools={name: ToolShape(custom=part.kind != "json") for name, part in arguments.items()},
            free_text=free_text,
            markers={text: token for text, token in self._controls.items() if text in texts},
        )
        is_parsed = form or thought.answers or start in _THINKS
        kept = self._tokenizer.special_ids.intersection(shape.markers.values() if is_parsed else ())
        budget = self._budget(shape, check_thinking_budget(thinking_token_budget))
        plan = ReplyPlan(shape=shape, kept_tokens=kept, thought_budget=budget)
        if not (output or form or budget):  # Nothing holds the model to its template's gap.
            loose = replace(thought, gap=thought.gap and THINK.gap)
            return replace(plan, shape=replace(shape, thought=loose))
        if parallel_tool_calls is None:
            # A model that was never taught to call tools repeats its call until it is cut off.
            parallel_tool_calls = bool(dialect.tools_variable or dialect.writes_calls)
        several = parallel_tool_calls and choice != "named"
        frame = _frame(shape, several, output=output is not None and not must_call)
        plan = self._with_grammar(plan, frame, arguments, output)
        _check_names(shape)
        _check_stop_ids(stop_ids, plan)
        return plan

    def _with_grammar(
        self,
        plan: ReplyPlan,
        frame: str | None,
        arguments: dict[str, Constraint],
        output: Constraint | None,
    ) -> ReplyPlan:
        shape = plan.shape
        calls = Calls(shape.form.notation, shape.markers) if shape.form else None
        names = {f"tool{index}": name for index, name in enumerate(arguments)}
        parts = {part: arguments[name]._replace(calls=calls) for part, name in names.items()}
        translation = self._grammars.combine(parts | ({"output": output} if output else {}), frame)
        tools = {
            name: replace(shape.tools[name], types=translation.types[part])
            for part, name in names.items()
        }
        unenforced = tuple(
            f"{names[part]}: {keyword}"
            for part, keywords in translation.unenforced.items()
            for keyword in keywords
        )
        shape = replace(shape, tools=tools)
        return replace(plan, shape=shape, grammar=translation.grammar, unenforced=unenforced)

    def plan_completion(self, prompt: str, structured_outputs: Any, budget: int) -> ReplyPlan:
        """For a plain prompt with a thinking budget. The prompt may hold some thinking already."""
        thought = self._tokenizer.dialect().thought_format
        is_thinking = prompt.rfind(thought.openings[0]) > prompt.rfind(thought.closing)
        start = Start.THINKING if is_thinking else None
        return self.plan(
            prompt, structured_outputs=structured_outputs, thinking_token_budget=budget, start=start
        )

    def _call_format(self, dialect: Dialect) -> CallFormat | None:
        if self._parser == "mistral" and "[ARGS]" in dialect.template:
            return FORMATS["mistral_args"]  # vLLM has one name for both.
        return FORMATS[self._parser] if self._parser else dialect.call_format

    def _format_for(self, dialect: Dialect, choice: str) -> CallFormat:
        form = self._call_format(dialect)
        if form is None and choice == "auto" and dialect.tools_variable:
            raise RequestError(
                "this chat template's format of tool calls isn't known; start the model with "
                "tool_call_parser, or set tool_choice to 'required' or a name",
                "tool_choice",
            )
        return form or FORMATS["hermes"]

    def _budget(self, shape: ReplyShape, tokens: int | None) -> ThoughtBudget | None:
        if tokens is None or shape.start not in _THINKS:
            return None
        thought = shape.thought
        openings = thought.openings if shape.start is Start.MAY_THINK else ()
        closing_ids = self._tokenizer.encode(thought.closing, add_special_tokens=False)
        return ThoughtBudget(tokens, openings, thought.closing, tuple(closing_ids))


def _frame(shape: ReplyShape, several: bool, output: bool) -> str | None:
    """None if the constraint is the whole reply."""
    is_plain = shape.start not in _THINKS and not shape.thought.answers
    if output and is_plain and not shape.tools:
        return None
    return Frame(shape, several=several, output=output).lark


def _check_names(shape: ReplyShape) -> None:
    """Muse addresses a message to a tool as it does to `user` and `self`."""
    if shape.form is None or not shape.thought.answers:
        return
    for name in shape.tools:
        header = shape.form.headers[0].replace("$name", name)
        if header.startswith((*shape.thought.openings, *shape.thought.answers)):
            raise RequestError(f"this model's format can't call a tool named {name}", "tools")


def _check_stop_ids(stop_ids: Sequence[int], plan: ReplyPlan) -> None:
    for marker, token in plan.shape.markers.items():
        if token in stop_ids and f"<[{token}]>" in (plan.grammar or ""):
            raise RequestError(
                f"stop_token_ids holds {marker}, which this reply's format needs; leave it "
                "out, or give it in stop",
                "stop_token_ids",
            )

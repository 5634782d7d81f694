"""Conversations as agents send them, under templates that are strict about turns."""

import pytest

from tests.chat.families import REAL, Model, template_of, tool
from tests.tiny import CHAT_TEMPLATE

STRICT = {
    "only the first system": "{% for m in messages if m.role != 'system' or m is "
    "sameas messages[0] %}{{ m.role }}: {{ m.content }}{{ m.tool_calls }}\n{% endfor %}"
    "{{ tools or '' }}",
    "no system, and turns": "{% for m in messages %}"
    "{% if (m.role == 'user') != loop.index is odd %}"
    "{{ raise_exception('take turns') }}{% endif %}{{ m.content }}\n{% endfor %}",
}
CALL = {"id": "call_0", "function": {"name": "f", "arguments": "{}"}}
CALLED = [
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_0", "content": "Result."},
]


def say(role, text):
    return {"role": role, "content": text}


@pytest.mark.parametrize("name", [*STRICT, *REAL, "google-gemma-2-2b-it", "trl-gemma3"])
def test_nothing_that_an_agent_says_is_refused_or_lost(name):
    model = Model(STRICT.get(name) or template_of(name))
    conversation = [
        say("system", "First rule."),
        say("developer", "Second rule."),
        say("user", "Some context."),
        say("user", "A task."),
        *CALLED,
        say("user", "A reminder."),
        say("assistant", "An answer."),
        say("assistant", "More of it."),
        say("system", "A later rule."),
        say("assistant", ""),
        say("user", "Go on."),
    ]
    prompt = model.render(conversation, [tool("f")])
    assert [m["content"] for m in conversation if m.get("content", "") not in prompt] == []


def test_a_later_instruction_leaves_the_prompt_before_it_as_it_was():
    model = Model(STRICT["only the first system"])
    start = [say("system", "Rule."), say("user", "Hi")]
    assert model.render([*start, say("system", "More.")]) == model.render(start) + "user: More.\n"


def test_a_template_that_takes_any_turns_gets_them_unchanged():
    conversation = [say("system", "a"), say("system", "b"), say("user", "c"), say("user", "d")]
    assert Model(CHAT_TEMPLATE).render(conversation).count("<|im_start|>") == 5


@pytest.mark.parametrize(
    ("start", "effort", "variables"),
    [
        ("{{ reasoning_effort }}", "minimal", {"reasoning_effort": "minimal"}),
        ("{{ reasoning_strength }}", "low", {"reasoning_strength": "low"}),
        ("{{ enable_thinking }}", "none", {"enable_thinking": False}),
        ("{{ {'none': 0, 'high': 1}[reasoning_effort] + 1 }}", "low", {"reasoning_effort": "high"}),
        ("{{ {'low': 0, 'high': 1}[reasoning_effort] + 1 }}", "max", {"reasoning_effort": "high"}),
        ("", "none", {}),
        ("", "low", None),
        ("[/THINK]", "none", None),
    ],
)
def test_an_effort_becomes_what_the_template_reads(start, effort, variables):
    assert Model(start + CHAT_TEMPLATE).tokenizer.dialect().effort_variables(effort) == variables


def test_enable_thinking_also_sets_deepseeks_switch():
    model = Model("{{ thinking is defined and thinking }}")
    assert (
        model.render([say("user", "Hi")], chat_template_kwargs={"enable_thinking": True}) == "True"
    )

"""Thinking is closed once it has taken its budget of tokens."""

import pytest

from engine.errors import RequestError
from engine.params import SamplingParams
from tests.chat.families import model_of, read

RAMBLING = "so x < y " * 9


def write(model, plan, wish, cursor=None):
    """The tokens of a model that writes `wish` as far as it may, and then what it must."""
    cursor, tokens = cursor or model.grammar(plan).cursor(), []
    wished = [token for part in wish for token in model.tokenizer.encode(part)]
    while wished and wished[0] in model.walker.allowed(cursor):
        tokens.append(wished.pop(0))
        cursor.advance(tokens[-1])
    while forced := cursor.forced_tokens():
        tokens.append(forced[0])
        cursor.advance(forced[0])
    return tokens


@pytest.mark.parametrize("name", ["hermes", "openai", "muse_glimmer", "gemma4", "mistral_args"])
@pytest.mark.parametrize("markers", ["spelled", "special"])
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("budget", [0, 1, 20])
def test_thinking_takes_its_budget_and_no_more(name, markers, is_open, budget):
    model = model_of(name, markers)
    thought = model.tokenizer.dialect().thought_format
    opening = thought.openings[0]
    plan = model.planner.plan("Hi" + opening * is_open, thinking_token_budget=budget)
    tokens = write(model, plan, [opening * (not is_open), *RAMBLING])
    text = model.tokenizer.decode(tokens)
    assert read(plan, text).reasoning == RAMBLING[:budget]
    assert thought.closing in text

    # A stream that moves is replayed through a new cursor, maybe in the middle of the closing.
    before = len(model.tokenizer.encode(opening * (not is_open))) + budget
    for cut in range(before, len(tokens), 3):
        cursor = model.grammar(plan).cursor()
        for token in tokens[:cut]:
            cursor.advance(token)
        assert write(model, plan, [], cursor) == tokens[cut:]


@pytest.mark.parametrize("markers", ["spelled", "special"])
@pytest.mark.parametrize("start", [["<think>", "a", "</think>", "\n\n"], ["<", "b"], []])
def test_an_answer_is_not_counted(markers, start):
    model = model_of("hermes", markers)
    plan = model.planner.plan("Hi", thinking_token_budget=12)
    text = model.tokenizer.decode(write(model, plan, [*start, *RAMBLING]))
    assert text == "".join(start) + RAMBLING


def test_a_character_is_finished_first():
    model = model_of("hermes")
    plan = model.planner.plan("<think>", thinking_token_budget=2)
    assert model.tokenizer.decode(write(model, plan, "a語b")) == "a語</think>"


def test_a_reply_that_cannot_think_needs_no_grammar():
    plan = model_of("hermes").planner.plan("<think></think>\n\n", thinking_token_budget=2)
    assert (plan.grammar, plan.thought_budget) == (None, None)


@pytest.mark.parametrize("budget", [-2, 1.5, True, "9"])
def test_a_budget_is_a_count(budget):
    with pytest.raises(RequestError, match="thinking_token_budget"):
        SamplingParams(thinking_token_budget=budget)
    assert SamplingParams(thinking_token_budget=-1).thinking_token_budget is None

"""Thinking and text are told apart token by token, in every family's format."""

import msgspec
import numpy as np
import pytest

from engine import SamplingParams
from engine.api.conversation import Turn
from engine.api.token_sorter import TokenSorter
from engine.protocol.messages import SCORE, Delta, Request, Scores
from tests.chat.families import SMALL, model_of, read
from tests.chat.test_formats import ARGUMENTS, TOOLS, as_written, call


@pytest.mark.parametrize("markers", ["spelled", "special"])
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("calls", [[], [call("edit", ARGUMENTS)]], ids=["text", "call"])
def test_the_scored_tokens_spell_the_text_and_no_marker(name, markers, calls):
    model = model_of(name, markers)
    message = {"role": "assistant", "reasoning_content": "Is a < b?", "content": "Yes, é < [x]."}
    prompt, reply = as_written(model, message | {"tool_calls": calls})
    plan = model.planner.plan(prompt, TOOLS)
    ids = model.tokenizer.encode(reply)
    params = SamplingParams(logprobs=0, skip_special_tokens=False)
    request = Request(id="", prompt=[], params=params, max_tokens=0, seed=0, stop_ids=frozenset())
    sorter = TokenSorter(Turn(request, plan, model.tokenizer, ""))
    scores = Scores(0, np.array([(id, -1, 1) for id in ids], SCORE).tobytes())
    found = sorter.push(Delta("", 0, ids, finish_reason="stop", scores=scores))
    said = read(plan, reply)
    spelt = b"".join(bytes(msgspec.json.decode(entry)["bytes"]) for entry in found)
    assert spelt.decode() == said.content
    thought = model.tokenizer.decode(ids[: sorter.thinking_tokens])
    assert said.reasoning in thought
    assert not said.content or "Yes" not in thought
    assert bool(thought) == bool(said.reasoning)

"""A request that is cut off anywhere goes on in another engine as if nothing had happened."""

from contextlib import aclosing

import numpy as np
import pytest

from engine import SamplingParams, StructuredOutputsParams
from engine.protocol.messages import Delta
from tests.servers import EngineThread
from tests.tiny import save_tiny

# Random bytes make characters that span tokens, and a stop string makes the stream hold text back.
FREE = {"stop": ["e never"], "logprobs": 1, "prompt_logprobs": 1, "presence_penalty": 1}
HELD = {"structured_outputs": StructuredOutputsParams(regex="[a-f]{3} é and then [a-f]{2,9}")}


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("model"), "gemma3_text")
    with EngineThread(folder) as first, EngineThread(folder) as second:
        yield first, second


def answer(thread, request):
    async def collect():
        async with aclosing(thread.engine.generate([request])) as bunches:
            return [delta async for bunch in bunches for delta in bunch]

    return thread.run(collect())


def joined(deltas, choice):
    own = [delta for delta in deltas if delta.choice == choice]
    tables = [scores.table for d in own for scores in (d.prompt_scores, d.scores) if scores]
    return (
        [token for delta in own for token in delta.token_ids],
        "".join(delta.text for delta in own),
        [delta.finish_reason for delta in own if delta.finish_reason],
        pytest.approx([x for table in tables for x in np.ravel(table["logprob"])], abs=1e-4),
    )


@pytest.mark.parametrize("settings", [FREE, HELD], ids=["free", "grammar"])
def test_the_rest_of_a_stream_is_what_would_have_followed(engines, settings):
    first, second = engines
    params = SamplingParams(n=2, max_tokens=24, min_tokens=3, **settings)
    request = first.engine.intake.request("Once upon a time there was", params, stream=True)
    whole = answer(first, request)
    assert request.after(whole) is None
    assert len(whole) > 10
    assert request.after([*whole[:-1], Delta(request.id, 0, error="gone")]) == request.after(
        whole[:-1]
    )
    for cut in range(len(whole)):
        pieced = whole[:cut] + answer(second, request.after(whole[:cut]))
        for choice in range(2):
            *exact, scores = joined(pieced, choice)
            assert (*exact, scores.expected) == joined(whole, choice)

"""The text stream against the `tokenizers` library's decoding of the whole sequence."""

import random

import pytest
import tokenizers
from tokenizers import decoders, normalizers

from engine.params import SamplingParams
from engine.text.spelling import Spelling, spelling_of
from engine.text.stream import TextStream
from tests.tiny import tiny_tokenizer

SPECIAL = "<|im_end|>"
PIECES = ["a", "b", "ab", " ", " the", "\n", "é", "🙂", "語", SPECIAL]


def sentencepiece():
    """Llama 2's arrangement: U+2581 for a space, one more before the text, and byte fallback."""
    merges = [("a", "b"), ("▁", "a"), ("h", "e"), ("▁", "t"), ("▁t", "he")]
    words = ["<|im_end|>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abthe語"]
    words += map("".join, merges)
    model = tokenizers.models.BPE({w: id for id, w in enumerate(words)}, merges, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    backend.add_special_tokens(["<|im_end|>"])
    return backend


@pytest.fixture(scope="module")
def byte_level():
    return tiny_tokenizer().backend_tokenizer


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def backend(request, byte_level):
    return byte_level if request.param == "byte-level" else sentencepiece()


def pushed(stream, tokens):
    parts = []
    for token in tokens:
        parts.append(stream.push(token))
        if stream.stop:
            break
    return parts


def test_any_text_streams_whole_and_is_cut_at_its_first_stop(backend):
    rng, stopped = random.Random(0), 0

    def text(most):
        return "".join(rng.choices(PIECES, k=rng.randint(1, most)))

    for _ in range(2000):
        skip, keep = rng.random() < 0.5, rng.random() < 0.5
        stops = [text(3) for _ in range(rng.randint(0, 3))]
        prompt, tokens = backend.encode(text(2)).ids, backend.encode(text(12)).ids
        # A special token is there for a stop that names it, though the text then skips it.
        is_named = any(SPECIAL in stop for stop in stops)
        prompt = backend.encode("a").ids + prompt if is_named else prompt
        hidden = skip and not is_named
        expected = backend.decode(prompt + tokens, hidden)[len(backend.decode(prompt, hidden)) :]
        cut = None
        for end in range(len(expected) + 1):
            if ending := [stop for stop in stops if expected[:end].endswith(stop)]:
                cut = max(ending, key=len)
                expected = expected[: end - len(cut)]
                break
        expected = expected.replace(SPECIAL, "") if skip else expected
        expected += cut if cut and keep else ""
        params = SamplingParams(
            stop=stops, skip_special_tokens=skip, include_stop_str_in_output=keep
        )
        stream = TextStream(backend, prompt, params)
        assert "".join(pushed(stream, tokens)) + stream.finish() == expected
        assert stream.stop == cut
        stopped += cut is not None
    assert 200 < stopped < 1800


def test_any_tokens_give_the_same_text_pushed_or_in_bulk(byte_level):
    rng = random.Random(1)
    for _ in range(2000):
        tokens = rng.choices(range(301), k=rng.randint(0, 20))  # Some are past the vocabulary.
        split = rng.randint(0, len(tokens))
        stream = TextStream(byte_level, [70], SamplingParams())
        text = "".join(pushed(stream, tokens[:split])) + stream.finish(tokens[split:])
        assert text == byte_level.decode(tokens, True)


def test_stops_are_searched_for_special_tokens_once_for_all_choices(byte_level, monkeypatch):
    searches, search = [], Spelling.skipped_in
    monkeypatch.setattr(Spelling, "skipped_in", lambda *a: (searches.append(1), search(*a))[1])
    for _ in range(3):
        stream = TextStream(byte_level, [], SamplingParams(stop=["once", f"a{SPECIAL}"]))
        for token in byte_level.encode(f"a{SPECIAL}").ids:
            stream.push(token)
        assert stream.stop == f"a{SPECIAL}"
    assert len(searches) == 1


def test_text_is_held_only_while_it_could_be_a_stop(byte_level):
    stream = TextStream(byte_level, [70], SamplingParams(stop="bcd"))
    assert pushed(stream, byte_level.encode("abcxb").ids) == ["a", "", "", "bcx", ""]
    assert (stream.finish(), stream.stop) == ("b", None)


def test_stops_count_only_after_min_tokens(byte_level):
    stream = TextStream(byte_level, [70], SamplingParams(stop="b", min_tokens=3))
    assert "".join(pushed(stream, byte_level.encode("abbcbd").ids)) == "abbc"


def test_a_verbatim_text_keeps_the_space_that_opens_it(backend):
    tokens = backend.encode(" a").ids
    spelt = b"".join(spelling_of(backend, True)[token] for token in tokens).decode()
    assert spelt.startswith(" ")
    assert TextStream(backend, [], SamplingParams(), verbatim=True).finish(tokens) == spelt


@pytest.mark.parametrize("seed", range(20))
def test_a_replayed_stream_goes_on_as_the_one_that_was_cut_off(backend, seed):
    draw = random.Random(seed)
    tokens = backend.encode("".join(draw.choices(PIECES, k=12))).ids
    params = SamplingParams(
        stop=["ab a", "é🙂x", "語語", f"{SPECIAL}a"], min_tokens=draw.randrange(9)
    )
    stream, pieces = TextStream(backend, [], params), []
    while len(pieces) < len(tokens) and stream.stop is None:
        pieces.append(stream.push(tokens[len(pieces)]))
    last = stream.finish()
    for cut in range(len(pieces)):
        resumed = TextStream(backend, [], params)
        resumed.replay(tokens[:cut])
        assert [resumed.push(token) for token in tokens[cut : len(pieces)]] == pieces[cut:]
        assert resumed.finish() == last

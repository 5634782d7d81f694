"""Tokenizers that come as tiktoken files, against tiktoken itself."""

import base64
import itertools
import json
import random
import re

import pytest

from engine import LLM, SamplingParams, StructuredOutputsParams
from engine.config import EngineConfig
from engine.errors import StartupError
from engine.text.tokenizer import Tokenizer
from tests.outside import outside_text
from tests.tiny import save_tiny

# The patterns as their makers spell them, for tiktoken's own regex engine.
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
KIMI = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [*"abAB12.'s \n\r\té漢の\u0301", "'LL", "  "]
PHI_SPECIALS = {
    "<|dummy_id_2|>": 100256,
    "<|endoftext|>": 100257,
    "<|system|>": 100261,
    "<|user|>": 100262,
    "<|assistant|>": 100263,
    "<|end|>": 100266,
    "<|dummy_id_11|>": 100275,
    "<|endofprompt|>": 100276,
    "<|dummy_id_12|>": 100277,
    "<|dummy_id_86|>": 100351,
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
HI = [{"role": "user", "content": "Hi"}]


def made_up_tokens():
    """Many span two words, so that a wrong cut changes the ids. They are ranked at random."""
    texts = [(one + other).encode() for one, other in itertools.product(PIECES, repeat=2)]
    parts = {text[:end] for text in texts for end in range(2, len(text) + 1)}
    # As in cl100k_base, none goes on with spaces after a line's end.
    merged = sorted(part for part in parts if not re.search(rb"[\r\n][ \t]", part))
    random.Random(0).shuffle(merged)
    return [bytes([byte]) for byte in range(256)] + merged


TOKENS = made_up_tokens()
LINES = [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(TOKENS)]
KIMI_NAMES = ["[BOS]", "[EOS]", "<|user|>", "<|assistant|>", "<|end|>", "<think>"]
KIMI_SPECIALS = {name: len(TOKENS) + 2 * place for place, name in enumerate(KIMI_NAMES)}


def save_kimi(folder, lines=LINES, **settings):
    added = {id: {"content": t, "special": t != "<think>"} for t, id in KIMI_SPECIALS.items()}
    usual = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        "eos_token": {"__type": "AddedToken", "content": "[EOS]"},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | settings))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('remote code ran')")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "tiktoken.model").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


def save_phi(folder, lines):
    settings = {"tokenizer_class": "Phi3SmallTokenizer", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "cl100k_base.tiktoken").write_text("\n".join(lines))
    return folder


def load(folder):
    return Tokenizer.load(EngineConfig(model=folder))


def assert_encodes_as_tiktoken(tokenizer, lines, pattern, specials):
    tiktoken = pytest.importorskip("tiktoken")
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    theirs = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    draw = random.Random(0)
    pieces = [*PIECES * 3, *specials, " the", "ing", "🙂", "\xa0"]
    texts = ["".join(draw.choices(pieces, k=draw.randrange(20))) for _ in range(2000)]
    for text in texts:
        ids = tokenizer.encode(text)
        assert ids == theirs.encode(text, allowed_special="all"), ascii(text)
        assert tokenizer.decode(ids) == b"".join(map(tokenizer.token_bytes, ids)).decode() == text
    whole = "".join(texts)
    in_parts = itertools.chain(*tokenizer.encode_in_parts(whole, add_special_tokens=True))
    assert list(in_parts) == theirs.encode(whole, allowed_special="all")


def test_kimis_tokenizer_encodes_as_tiktoken_does(tmp_path):
    tokenizer = load(save_kimi(tmp_path))
    assert (tokenizer.size, tokenizer.eos_id) == (len(TOKENS) + 256, KIMI_SPECIALS["[EOS]"])
    assert tokenizer.special_ids == {*range(len(TOKENS), tokenizer.size)} - {
        KIMI_SPECIALS["<think>"]
    }
    assert tokenizer.render_chat(HI) == "[BOS]<|user|>\nHi<|end|>\n<|assistant|>\n"
    reserved = {f"<|reserved_token_{len(TOKENS) + 1}|>": len(TOKENS) + 1}
    assert_encodes_as_tiktoken(tokenizer, LINES, KIMI, KIMI_SPECIALS | reserved)


def test_phi3_smalls_tokenizer_encodes_as_tiktoken_does(tmp_path):
    unused = {rank: b"\xff" + rank.to_bytes(3) for rank in range(len(TOKENS), 100256)}
    lines = LINES + [f"{base64.b64encode(each).decode()} {rank}" for rank, each in unused.items()]
    tokenizer = load(save_phi(tmp_path, lines))
    assert (tokenizer.size, tokenizer.eos_id) == (100352, 100257)
    assert tokenizer.special_ids == {*range(100256, 100352)}
    assert tokenizer.render_chat(HI) == "<|endoftext|><|user|>\nHi<|end|>\n<|assistant|>\n"
    assert_encodes_as_tiktoken(tokenizer, lines, CL100K, PHI_SPECIALS)


def test_the_published_cl100k_base_encodes_as_tiktoken_does(tmp_path):
    lines = outside_text("tokenizers/cl100k_base.tiktoken").splitlines()
    tokenizer = load(save_phi(tmp_path, lines))
    assert tokenizer.encode("hello world") == [15339, 1917]
    assert_encodes_as_tiktoken(tokenizer, lines, CL100K, PHI_SPECIALS)


def test_a_model_chats_stops_and_follows_a_grammar(tmp_path):
    end = KIMI_SPECIALS["<|end|>"]
    save_tiny(tmp_path, tokenizer=False, vocab_size=len(TOKENS) + 256, eos_token_id=end)
    with LLM(save_kimi(tmp_path), device="cpu", num_gpu_blocks_override=32) as llm:
        constraint = StructuredOutputsParams(regex="漢の(ab){3}")
        params = SamplingParams(structured_outputs=constraint, max_tokens=30, seed=0)
        (result,) = llm.chat(HI, params)
        assert result.prompt_token_ids[:2] == [KIMI_SPECIALS["[BOS]"], KIMI_SPECIALS["<|user|>"]]
        assert (result.outputs[0].text, result.outputs[0].finish_reason) == ("漢のababab", "stop")
        for stop in (end, KIMI_SPECIALS["[EOS]"]):
            (result,) = llm.generate("ab", SamplingParams(logit_bias={stop: 100}))
            assert (result.outputs[0].text, result.outputs[0].finish_reason) == ("", "stop")


@pytest.mark.parametrize(
    "lines",
    [
        [f"{line}\r" for line in LINES],
        [f"\ufeff{LINES[0]}", *LINES[1:], "", " "],
        [line.replace(" ", "\t") for line in reversed(LINES)],
    ],
    ids=["CRLF", "BOM and blank lines", "tabs in another order"],
)
def test_a_file_that_was_saved_again_reads_the_same(tmp_path, lines):
    tokenizer = load(save_kimi(tmp_path, lines))
    assert [tokenizer.token_bytes(id) for id in range(len(TOKENS))] == TOKENS


@pytest.mark.parametrize(
    ("lines", "settings", "cause"),
    [
        (["version https://git-lfs.github.com/spec/v1"], {}, "line 1 of tiktoken.model .*git-lfs"),
        ([*LINES[:9], "C?== 9"], {}, "line 10 of tiktoken.model is not a token in base64"),
        (LINES[:300] + LINES[301:], {}, "no token of its own for rank 300"),
        ([*LINES, f"AA== {len(LINES)}"], {}, "no token of its own for rank 0"),
        ([], {}, "no token for the byte 0x00"),
        (LINES[:-1], {}, "cut short"),
        (LINES, {"added_tokens_decoder": {}}, "no added_tokens_decoder"),
        (LINES, {"eos_token": "</s>"}, "eos_token '</s>' is not in the vocabulary"),
        (LINES, {"tokenizer_class": "Phi3SmallTokenizer"}, "it has no cl100k_base.tiktoken"),
    ],
)
def test_a_broken_tokenizer_is_refused_with_the_cause(tmp_path, lines, settings, cause):
    with pytest.raises(StartupError, match=cause):
        load(save_kimi(tmp_path, lines, **settings))

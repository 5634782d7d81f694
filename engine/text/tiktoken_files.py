"""Reads a tokenizer that is published as a tiktoken file, with Python code that Quire never runs.

The file ranks byte strings, and nothing more. What that code adds is described here: the pattern
that cuts a text into words, and the tokens that follow the ranks.
"""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from engine.text.files import TokenizerFiles
from engine.text.spelling import byte_level_name

Settings = Mapping[str, Any]  # Those of tokenizer_config.json.
NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token")

CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BEFORE_A_WORD = r"[^\r\n\p{L}\p{N}]?"
NOT_WORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# Letters without case count as both, but for Chinese characters.
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
KIMI_RESERVED = 256


@dataclass(frozen=True)
class Description:
    file: str
    pattern: str  # In Oniguruma's syntax.
    added_tokens: Callable[[Settings], dict[int, AddedToken]]
    named_tokens: Mapping[str, str]  # Where the settings have none.


def _phi3_small_tokens(_settings: Settings) -> dict[int, AddedToken]:
    names = {
        100256: "dummy_id_2",
        100257: "endoftext",
        100258: "fim_prefix",
        100259: "fim_middle",
        100260: "fim_suffix",
        100261: "system",
        100262: "user",
        100263: "assistant",
        100264: "dummy_id_0",
        100265: "dummy_id_1",
        100266: "end",
        100276: "endofprompt",
    }
    padding = (id for id in range(100267, 100352) if id not in names)
    names |= {id: f"dummy_id_{number}" for number, id in enumerate(padding, start=3)}
    return {id: _added(f"<|{name}|>") for id, name in names.items()}


def _kimi_tokens(settings: Settings) -> dict[int, AddedToken]:
    declared = {
        int(id): _added(token["content"], special=token.get("special", True))
        for id, token in settings.get("added_tokens_decoder", {}).items()
    }
    if not declared:
        raise ValueError("tokenizer_config.json has no added_tokens_decoder")
    reserved = range(min(declared), min(declared) + KIMI_RESERVED)
    return {id: _added(f"<|reserved_token_{id}|>") for id in reserved} | declared


def _added(text: str, *, special: bool = True) -> AddedToken:
    return AddedToken(text, special=special, normalized=False)


# By `tokenizer_class`.
DESCRIPTIONS = {
    "Phi3SmallTokenizer": Description(
        file="cl100k_base.tiktoken",
        pattern=rf"{CONTRACTION}|{BEFORE_A_WORD}\p{{L}}+|{NOT_WORDS}",
        added_tokens=_phi3_small_tokens,
        named_tokens={"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>"},
    ),
    "TikTokenTokenizer": Description(
        file="tiktoken.model",
        pattern=(
            r"\p{Han}+"
            f"|{BEFORE_A_WORD}{UPPER}*{LOWER}+{CONTRACTION}?"
            f"|{BEFORE_A_WORD}{UPPER}+{LOWER}*{CONTRACTION}?"
            f"|{NOT_WORDS}"
        ),
        added_tokens=_kimi_tokens,
        named_tokens={"bos_token": "[BOS]", "eos_token": "[EOS]"},
    ),
}


def load_tiktoken(files: TokenizerFiles) -> Any | None:
    """transformers' tokenizer for those files, or None if they are of another kind."""
    from transformers import PreTrainedTokenizerFast

    settings = files.read_json("tokenizer_config.json")
    description = DESCRIPTIONS.get(settings.get("tokenizer_class", ""))
    if description is None:
        return None
    if (path := files.find(description.file)) is None:
        if files.find("tokenizer.json"):  # Someone has converted it.
            return None
        raise FileNotFoundError(f"it has no {description.file}")
    backend = _convert(_read_ranks(path), description, settings)
    template = settings.get("chat_template")
    if path := files.find("chat_template.jinja"):
        template = path.read_text(encoding="utf-8-sig")
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template,
        **_named_tokens(backend, description, settings),
    )


def _read_ranks(path: Path) -> dict[str, int]:
    """By each token's name in a byte-level vocabulary."""
    ranks: dict[str, int] = {}
    # A byte that is no text spoils its line, which is then named.
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            token, rank = line.split()
            ranks[byte_level_name(base64.b64decode(token, validate=True))] = int(rank)
        except ValueError:
            raise ValueError(
                f"line {number} of {path.name} is not a token in base64 and its rank: {line!a:.60}"
            ) from None
    if gaps := set(range(len(ranks))).difference(ranks.values()):
        raise ValueError(f"{path.name} has no token of its own for rank {min(gaps)}")
    for byte in range(256):
        if byte_level_name(bytes([byte])) not in ranks:
            raise ValueError(f"{path.name} has no token for the byte {byte:#04x}")
    return ranks


def _convert(
    ranks: dict[str, int], description: Description, settings: Settings
) -> tokenizers.Tokenizer:
    """tiktoken joins any two neighbours that make a token, the lowest rank first."""
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    backend = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex(description.pattern), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    added = sorted(description.added_tokens(settings).items())
    backend.add_tokens([token for _, token in added])
    for id, token in added:
        if backend.token_to_id(token.content) != id:
            raise ValueError(
                f"{description.file} has {len(ranks):,} tokens, so {token.content} can't have the "
                f"id {id}; the file is cut short, or another model's"
            )
    return backend


def _named_tokens(
    backend: tokenizers.Tokenizer, description: Description, settings: Settings
) -> dict[str, str]:
    named = dict(description.named_tokens)
    for key in NAMED_TOKENS:
        if token := settings.get(key):
            named[key] = token["content"] if isinstance(token, dict) else token
    for key, text in named.items():
        if backend.token_to_id(text) is None:  # transformers would give it a new id.
            raise ValueError(f"its {key} {text!r} is not in the vocabulary")
    return named

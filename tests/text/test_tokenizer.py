"""The tokenizer and its chat templates, against transformers."""

import json
import random
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers

from engine.config import EngineConfig
from engine.errors import RequestError, StartupError
from engine.text import chat, windows
from engine.text.tokenizer import Tokenizer
from tests.tiny import BOS, EOS, save_tiny, tiny_tokenizer

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(tiny_tokenizer())


def test_the_real_tokenizer_is_transformers(real_model):
    ours = Tokenizer.load(EngineConfig(model=real_model))
    theirs = transformers.AutoTokenizer.from_pretrained(real_model)
    text = "Grüße , 世界 🙂\n<|im_end|>"
    ids = ours.encode(text)
    assert ids == theirs.encode(text)
    assert ours.decode(ids) == b"".join(map(ours.token_bytes, ids)).decode() == text
    assert (ours.size, ours.eos_id) == (len(theirs), theirs.eos_token_id)
    assert ours.token_texts == [ours.decode([id]) for id in range(ours.size)]
    assert ours.token_bytes(ours.size) == b""
    rendered = theirs.apply_chat_template(HI, tokenize=False, add_generation_prompt=True)
    assert ours.render_chat(HI) == rendered


def test_a_template_comes_from_a_file_or_from_text(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)
    template = "{{ messages[0].content }}{{ mark }}"
    (tmp_path / "mine.jinja").write_text(template)
    for setting in (template, str(tmp_path / "mine.jinja")):
        tokenizer = Tokenizer.load(EngineConfig(model=str(tmp_path), chat_template=setting))
        assert tokenizer.render_chat(HI, chat_template_kwargs={"mark": "!"}) == "Hi!"
    with pytest.raises(StartupError, match="neither a file"):
        Tokenizer.load(EngineConfig(model=str(tmp_path), chat_template="missing.jinja"))
    with pytest.raises(StartupError, match="not valid Jinja; line 2"):
        Tokenizer.load(EngineConfig(model=str(tmp_path), chat_template="\n{% if %}"))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, kind):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="skip_tokenizer_init"):
        Tokenizer.load(EngineConfig(model=str(tmp_path)))


def test_past_calls_reach_the_template_as_objects(tokenizer):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    template = "{{ messages[0].content }}{{ messages[0].tool_calls[0].function.arguments.a }}"
    assert tokenizer.render_chat(messages, chat_template=template) == "1"


@pytest.mark.parametrize("ids", ["ab", [None, None]], ids=["by id", "by order"])
def test_a_template_of_single_calls_gets_each_call_with_its_result(tokenizer, ids):
    calls = [{"id": id, "function": {"name": name}} for id, name in zip(ids, "fg", strict=True)]
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": call["function"]["name"].upper()}
        for call in calls
    ]
    turn = [{"role": "assistant", "content": "So", "tool_calls": calls}]
    turn += results[::-1] if ids[0] else results
    template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
        "{{ raise_exception('too many') if loop.index > most }}({{ call.function.name }})"
        "{% endfor %} {% endfor %}"
    )

    def render(most):
        options = {"chat_template": template, "chat_template_kwargs": {"most": most}}
        return tokenizer.render_chat((HI + turn) * 2, **options)

    assert render(1) == "Hi So(f) F (g) G " * 2
    assert render(2).startswith("Hi So(f)(g) ")
    with pytest.raises(RequestError, match="too many"):
        render(0)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "template failed"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "seconds",
        ),
    ],
)
def test_a_template_that_fails_or_oversteps_fails_its_request(
    tokenizer, monkeypatch, template, words
):
    monkeypatch.setattr(chat, "MAX_TEMPLATE_SECONDS", 1.0)
    with pytest.raises(RequestError, match=words):
        tokenizer.render_chat(HI, chat_template=template)


def test_half_a_surrogate_pair_is_refused(tokenizer):
    with pytest.raises(RequestError, match="Unicode"):
        tokenizer.encode("a\ud800")


@pytest.mark.parametrize("trims", [False, True])
def test_token_starts_point_into_a_text_that_the_tokenizer_changes(trims):
    pretrained = tiny_tokenizer()
    backend = pretrained.backend_tokenizer
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=trims)
    backend.add_special_tokens([tokenizers.AddedToken("<u>", rstrip=True, special=True)])
    tokenizer, text = Tokenizer(pretrained), "<u>\nHe\u0301 the<u>  X"
    pairs = zip(tokenizer.encode(text), tokenizer.token_starts(text, True), strict=True)
    named = [(tokenizer.token_texts[id], start) for id, start in pairs]
    assert named == [("<u>", 0), ("H", 4), ("é", 5), (" the", 7), ("<u>", 11), ("X", 16)]


def grouping_digits_from_the_right():
    pretrained = tiny_tokenizer()
    backend = pretrained.backend_tokenizer
    vocabulary = backend.get_vocab() | {"11": 285, "111": 286}
    backend.model = tokenizers.models.BPE(vocabulary, [("1", "1"), ("11", "1")])
    groups = tokenizers.Regex(r"\d{1,3}(?=(?:\d{3})*\b)")
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [tokenizers.pre_tokenizers.Split(groups, "isolated"), backend.pre_tokenizer]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{BOS} $A {EOS}", special_tokens=[(BOS, 0), (EOS, 2)]
    )
    return Tokenizer(pretrained)


@pytest.mark.parametrize("kind", ["real", "digits"])
def test_a_text_has_the_same_tokens_in_parts_as_whole(real_model, monkeypatch, kind):
    monkeypatch.setattr(windows, "WINDOW", 1023)
    monkeypatch.setattr(windows, "MARGIN", 96)
    is_real = kind == "real"
    tokenizer = (
        Tokenizer.load(EngineConfig(model=real_model))
        if is_real
        else grouping_digits_from_the_right()
    )
    pieces = ["the ", "a", " ", "\n", " \n", "1", "世界", "🙂", "é", EOS, "-", "ab", "\u3000"]
    draw = random.Random(0)
    for _ in range(2):
        text = "".join(draw.choice(pieces) * draw.choice([1, 2, 7, 40, 1501]) for _ in range(150))
        for special in (False, True):
            parts = list(tokenizer.encode_in_parts(text, special))
            assert len(parts) > 10
            assert [id for part in parts for id in part] == tokenizer.encode(text, special)


def test_a_run_that_fits_no_window_is_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(windows, "MAX_WINDOW_BYTES", 2**17)
    assert sum(map(len, tokenizer.encode_in_parts("a" * 2**18, False))) == 2**18
    with pytest.raises(RequestError, match="run of spaces"):
        list(tokenizer.encode_in_parts(" " * 2**18, False))


def test_a_folder_with_tekken_json_loads_though_mistral_common_is_installed(tmp_path):
    library = pytest.importorskip("mistral_common")
    folder = save_tiny(tmp_path, "mistral")
    shutil.copy(Path(library.__file__).parent / "data/tekken_240718.json", folder / "tekken.json")
    assert Tokenizer.load(EngineConfig(model=folder)).encode("Hi") == tiny_tokenizer().encode("Hi")


@pytest.mark.parametrize(("family", "words"), [("mistral3", 2), ("llama", 1)])
def test_mistral_small_gets_its_own_pattern_and_its_processors_template(tmp_path, family, words):
    saved = tiny_tokenizer()
    filler = {f"#{id}": id for id in range(len(saved), 100_001)}  # transformers skips smaller ones.
    saved.backend_tokenizer.model = tokenizers.models.BPE(saved.get_vocab() | filler, [])
    steps = tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(r"(?i:'s|'t)|\p{L}+|\s+"), "isolated")
    as_bytes = steps.ByteLevel(add_prefix_space=False, use_regex=False)
    saved.backend_tokenizer.pre_tokenizer = steps.Sequence([split, as_bytes])
    saved.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    config = {"model_type": family, "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer.load(EngineConfig(model=str(tmp_path)))
    cut = tokenizers.Tokenizer.from_str(tokenizer.json).pre_tokenizer.pre_tokenize_str("eBay")
    assert len(cut) == words
    assert tokenizer.render_chat(HI) == "Hi!"

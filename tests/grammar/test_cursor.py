import pytest
import tokenizers

from engine.errors import GrammarError
from engine.grammar.cursor import advance_all
from engine.grammar.masks import MaskTable
from tests.grammar.walker import EOS, VOCAB_SIZE, Walker, tokens_in
from tests.tiny import tiny_tokenizer


def after(walker, grammar, text):
    cursor = grammar.cursor()
    for token in walker.encode(text):
        cursor.advance(token)
    return cursor


def test_cursors_of_one_grammar_are_independent(walker):
    grammar = walker.grammar(choice=["ax1", "ay2", "bz"])
    first, second = after(walker, grammar, "a"), after(walker, grammar, "b")
    assert walker.allowed(first) == walker.encode("xy")
    assert walker.allowed(second) == walker.encode("z")
    assert walker.allowed(after(walker, grammar, "ax")) == walker.encode("1")
    assert walker.allowed(grammar.cursor()) == walker.encode("ab")


def test_every_stop_id_is_allowed_only_when_complete_and_past_min_tokens(walker):
    grammar = walker.grammar(regex="x{2,3}", stop_ids=(1, EOS))
    x = walker.encode("x")
    assert walker.allowed(after(walker, grammar, "x")) == x
    complete = after(walker, grammar, "xx")
    assert (complete.is_complete, complete.is_finished) == (True, False)
    assert walker.allowed(complete) == [1, EOS, *x]
    assert walker.allowed(complete, may_stop=False) == x
    assert after(walker, grammar, "xxx").is_finished


def test_without_stop_ids_a_complete_output_goes_on(walker):
    grammar = walker.grammar(regex="x+", stop_ids=())
    assert walker.allowed(after(walker, grammar, "x")) == walker.encode("x")


def test_an_ordinary_stop_id_is_masked_until_the_output_is_complete(walker):
    x, y = walker.encode("xy")
    grammar = walker.grammar(regex="[xy]{2,}", stop_ids=(y,))
    assert walker.allowed(grammar.cursor()) == [x]
    assert walker.allowed(after(walker, grammar, "xx")) == [x, y]
    assert walker.allowed(after(walker, grammar, "xx"), may_stop=False) == [x]


def test_forced_text_is_spelled_around_a_stop_id(walker):
    (true,) = walker.encode("true")
    grammar = walker.grammar(regex="x=true", stop_ids=(true,))
    assert grammar.cursor().forced_tokens() == walker.encode("x=")
    assert set(walker.outputs(grammar)) == {"x=true"}


def test_text_that_only_a_stop_id_spells_is_an_error(walker):
    cursor = after(walker, walker.grammar(regex="xyz", stop_ids=walker.encode("y")), "x")
    assert walker.allowed(cursor)
    assert "stop token" in cursor.error


def test_a_token_outside_the_grammar_is_an_error_for_good(walker):
    cursor = after(walker, walker.grammar(regex="x+"), "x")
    with pytest.raises(GrammarError):
        cursor.advance(*walker.encode("y"))
    assert (cursor.is_complete, cursor.is_finished) == (False, False)
    with pytest.raises(GrammarError):
        cursor.advance(*walker.encode("x"))


@pytest.fixture(params=[-1, 1000], ids=["on threads", "unaided"])
def _either_way(request, monkeypatch):
    for module in ("cursor", "masks"):
        monkeypatch.setattr(f"engine.grammar.{module}.UNAIDED_SECONDS", request.param)


@pytest.mark.usefixtures("_either_way")
def test_a_batch_advances_as_its_cursors_do_alone(walker):
    cursors = [walker.grammar(regex=pattern).cursor() for pattern in ("[xy]z+", "[xy]", "[ab]")]
    advance_all([(cursor, *walker.encode("x")) for cursor in cursors])
    assert walker.encode("z")[0] in walker.allowed(cursors[0])
    assert [cursor.is_finished for cursor in cursors] == [False, True, False]
    assert [cursor.error is None for cursor in cursors] == [True, True, False]


@pytest.mark.usefixtures("_either_way")
def test_a_dead_end_met_in_a_mask_is_an_error_and_no_clean_stop(walker):
    grammar = walker.compiler.compile('start: "x" T\nT: /a/ & /b/', frozenset([EOS]))
    cursor, healthy = after(walker, grammar, "x"), walker.grammar(regex="y").cursor()
    table = MaskTable(2, VOCAB_SIZE)
    _, row = table.add([cursor, healthy], [True, True])
    assert cursor.error
    assert not cursor.is_finished
    assert (healthy.error, tokens_in(table.masks[row])) == (None, walker.encode("y"))


@pytest.mark.usefixtures("_either_way")
def test_a_batch_of_masks_equals_the_masks_alone(walker):
    cursors = [
        after(walker, walker.grammar(regex="x+"), "x"),
        after(walker, walker.grammar(json_object=True), '{"'),
        after(walker, walker.grammar(regex="[xy]+", stop_ids=walker.encode("y")), "x"),
    ]
    may_stop = [True, True, False]
    table = MaskTable(3, VOCAB_SIZE)
    rows = table.add(cursors, may_stop)
    assert list(map(tokens_in, table.masks[rows])) == list(map(walker.allowed, cursors, may_stop))


def test_masks_that_repeat_share_a_row_until_they_change(walker, monkeypatch):
    monkeypatch.setattr("engine.grammar.masks.UNAIDED_SECONDS", 1000)
    stop_at_y = walker.grammar(regex="[xy]*z+", stop_ids=walker.encode("y"))
    cursors = [walker.grammar(regex="[xy]*z+").cursor() for _ in range(3)] + [stop_at_y.cursor()]
    may_stop = [True, False, True, True]
    table = MaskTable(4, VOCAB_SIZE)
    used = []
    for text in ("xxxx", "xxxx", "zzxx", "zzxx"):
        advance_all(zip(cursors, (walker.encode(letter)[0] for letter in text), strict=True))
        alone = [
            walker.allowed(c.fork(), stops) for c, stops in zip(cursors, may_stop, strict=True)
        ]
        table.clear()
        rows = table.add(cursors, may_stop)
        assert list(map(tokens_in, table.masks[rows])) == alone
        used.append(len(table.masks))
    assert used == [4, 2, 4, 4]


def test_free_text_holds_no_control_token_and_no_id_past_the_tokenizer(walker):
    allowed = walker.allowed(walker.grammar(regex="(?s).+").cursor())
    assert min(allowed) > EOS
    assert max(allowed) < walker.tokenizer.get_vocab_size() < VOCAB_SIZE


def test_text_that_spells_a_control_token_is_written_in_ordinary_ones(walker):
    grammar = walker.grammar(choice=["a<|im_end|>b"])
    assert EOS not in grammar.cursor().forced_tokens()
    assert set(walker.outputs(grammar, 1)) == {"a<|im_end|>b"}


def test_an_empty_output_ends_even_where_no_stop_id_is_allowed(walker):
    cursor = walker.grammar(choice=[""]).cursor()
    assert walker.allowed(cursor, may_stop=False) == [EOS]
    assert cursor.is_finished


def test_forced_tokens_are_those_that_the_masks_force_one_by_one(walker):
    fields = {"the_string": {"enum": ["interesting", "other é"]}, "attr": {"type": "boolean"}}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    grammar = walker.grammar(json=schema | {"type": "object"})
    seen = 0
    for text in set(walker.outputs(grammar)):
        tokens = walker.encode(text)
        for length in range(len(tokens)):
            ahead = grammar.cursor()
            for token in tokens[:length]:
                ahead.advance(token)
            for forced in ahead.forced_tokens():
                assert walker.allowed(ahead) == [forced]
                ahead.advance(forced)
                seen += 1
    assert seen > 100


def test_a_sentencepiece_vocabulary_adds_no_space_to_forced_text():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "b", "▁a", "ab"]
    model = tokenizers.models.BPE(
        {piece: index for index, piece in enumerate(pieces)},
        [("▁", "a"), ("a", "b")],
        unk_token="<unk>",
        byte_fallback=True,
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [tokenizers.decoders.Replace("▁", " "), tokenizers.decoders.ByteFallback()]
    tokenizer.decoder = tokenizers.decoders.Sequence([*steps, tokenizers.decoders.Fuse()])
    tokenizer.add_special_tokens(pieces[:3])
    walker = Walker(tokenizer)
    assert set(walker.outputs(walker.grammar(choice=["ab a€"]), 4)) == {"ab a€"}


@pytest.mark.parametrize("text", ["e\u0301 \u2126 \u09df", "the end", "a [X] b"])
def test_forced_text_is_not_normalised_or_padded_as_a_prompt_would_be(text):
    tokenizer = tiny_tokenizer().backend_tokenizer
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.add_tokens([tokenizers.AddedToken("[X]", lstrip=True, rstrip=True)])
    walker = Walker(tokenizer)
    assert set(walker.outputs(walker.grammar(choice=[text]), 4)) == {text}

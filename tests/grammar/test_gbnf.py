"""GBNF means what it means to xgrammar."""

import itertools
import random
import re

import pytest
import xgrammar

from engine.errors import RequestError
from engine.grammar import lexemes
from engine.grammar.gbnf import translate_gbnf
from tests.grammar.walker import EOS
from tests.outside import outside_text

SHORT_TEXTS = ["".join(t) for size in range(5) for t in itertools.product("abc", repeat=size)]
SAMPLES = {
    "arithmetic": ["a=b\n", "a +(1 *b) = c \n\n2=x\n"],
    "c": ["int f(){returnx = 1;return a;while(x<1){}/* * */}", "float  g(char c){if(a==b){}}"],
    "chess": ["1. e4 e5\n2. Nf3 O-O\n"],
    "english": ["Hello, you.\nYes!"],
    "japanese": ["こんにちは 世界。"],
    "json": ['{"a": [1, -2.5e3, "\\u00e9"],\n  "b": {} } '],
    "json_arr": ['[\n{"a": 1},\nnull]'],
    "list": ["- one - two\n- é\n"],
}


def oracle(text):
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
    compiled = compiler.compile_grammar(text.replace("::= |", '::= "" |'))  # It needs the quotes.
    matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)

    def accepts(output):
        matcher.reset()
        return matcher.accept_string(output) and matcher.is_terminated()

    return accepts


def assert_same_verdicts(walker, text, outputs):
    expected = list(filter(oracle(text), outputs))
    try:
        grammar = walker.grammar(grammar=text)
    except RequestError as error:
        assert ("no output matches" in str(error), expected) == (True, []), text  # noqa: PT017
        return 0
    assert [output for output in outputs if walker.accepts(grammar, output)] == expected, text
    return len(expected)


def random_grammar(rng):
    names = ["root", "x", "y-z"][: rng.randint(1, 3)]

    def item(depth):
        kind = rng.random()
        if kind < 0.35:
            text = '"' + "".join(rng.choices("abc", k=rng.choice([0, 1, 1, 1, 2, 3]))) + '"'
        elif kind < 0.55:
            text = rng.choice(["[ab]", "[^a]", "[a-c]", "[bc]"])
        else:
            text = rng.choice(names) if kind < 0.85 or depth > 1 else f"({options(depth + 1)})"
        # xgrammar crashes on some counts of a recursive rule.
        counts = [] if any(name in text for name in names) else ["{2}", "{1,2}", "{2,}"]
        return text + rng.choice([""] * 7 + ["*", "+", "?", *counts])

    def options(depth):
        lengths = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
        return " | ".join(" ".join(item(depth) for _ in range(length)) for length in lengths)

    return "\n".join(f"{name} ::= {options(0)}" for name in names)


def test_random_grammars_have_xgrammars_verdicts(walker):
    grammars = [random_grammar(random.Random(seed)) for seed in range(150)]
    assert sum(assert_same_verdicts(walker, text, SHORT_TEXTS) for text in grammars) > 1000


@pytest.mark.parametrize("name", SAMPLES)
def test_llama_cpps_samples_have_xgrammars_verdicts(walker, name):
    text, rng = outside_text(f"llama.cpp/grammars/{name}.gbnf"), random.Random(0)
    outputs = list(SAMPLES[name])
    for sample in SAMPLES[name] * 40:
        start = rng.randrange(len(sample))
        new = rng.choice(["", *sample])
        outputs.append(sample[:start] + new + sample[start + rng.randint(0, 2) :])
    assert all(map(oracle(text), SAMPLES[name]))
    assert assert_same_verdicts(walker, text, outputs) < len(outputs)


@pytest.mark.parametrize("nesting", ["", ' | "(" root ")"'], ids=["regular", "recursive"])
@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ('words ::= [a-z .]+\nroot ::= words "."', "..", "a"),
        ('line ::= [^\\n]+\nroot ::= "<r>" line "</r>"', "<r>a</r></r>", "<r></r>"),
        ('n ::= [0-9]+\nroot ::= n "." "x" | n "." n', "1.x", "1."),
        ('ws ::= ([ \\n] ws)?\nroot ::= "a" ws "\\n"', "a \n\n", "a\n "),
    ],
)
def test_a_rule_gives_back_what_the_next_one_needs(walker, text, nesting, right, wrong):
    grammar = walker.grammar(grammar=text + nesting)
    assert walker.accepts(grammar, right)
    assert not walker.accepts(grammar, wrong)
    assert walker.accepts(grammar, f"({right})") == bool(nesting)
    cursor = grammar.cursor()
    for token in walker.encode(right):
        cursor.advance(token)
    assert cursor.is_finished or EOS in walker.allowed(cursor)


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ('root ::= "a"\n  | "b" # or "c"\n  | my_rule.2\nmy_rule.2 ::= "d"', "d", "c"),
        ('root ::= "a" |\r\n "b" |\r\n', "", "ab"),
        (r'root ::= "\x41\u00e9\U0001F600\t\'\[\e"', "Aé😀\t'[\x1b", "A"),
        (r"root ::= [-a\]\-&&~/^]+ [+-] [\^\.]", "-a]&~/^+.", "b+."),
        ('root ::= . "." [^]', "\n.é", ".."),
        ('root ::= "ab"{ 2 , 3 } "c"{0} "d"+?', "abab", "abb"),
        ('root ::= A a START\nA ::= "x"\na ::= "y" (="z")\nSTART ::= "z"', "xyz", "xy"),
        ('root ::= "a" | loop\nloop ::= "b" loop', "a", "b"),
        ('root ::= "x" | b*\nb ::= "y" | "(" root+ ")"', "y(x(y))", "yx"),
        ('root ::= "(" root{2,3} ")" | "a"', "(a(aaa))", "(a)"),
    ],
)
def test_the_syntax_of_llama_cpp_and_xgrammar_is_read(walker, text, right, wrong):
    grammar = walker.grammar(grammar=text)
    assert walker.accepts(grammar, right)
    assert not walker.accepts(grammar, wrong)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('root ::= "a"\nx ::= ("b"', "line 2.*expected \\)"),
        ('root ::= "a', "line 1"),
        ("root ::= other", "no definition of other"),
        ('root ::= "a"\nroot ::= "b"', "root twice"),
        (r'root ::= "\q"', r"unknown escape \\q"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "backwards"),
        ('root ::= <think> "a"', "can't name tokens"),
        ('root ::= "a" root', "no output matches"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(walker, text, cause):
    with pytest.raises(RequestError, match=cause):
        walker.grammar(grammar=text)


def test_text_stays_in_one_lexeme_where_nothing_can_overrun():
    """A lexeme for each character would make every mask walk the parser through the vocabulary."""
    for text in ('root ::= "(" root ")" | "\'" [^\']* "\'"', 'root ::= ([^()] | "(" root ")")*'):
        lark = translate_gbnf(text)
        assert re.search(r"^T\d+: .*10ffff.*\{0,\}", lark, re.MULTILINE)


def test_a_grammar_too_large_to_search_keeps_its_language(walker, monkeypatch):
    monkeypatch.setattr(lexemes, "_PATIENCE", 0)
    text = 'root ::= "a" root "b" | word "c"\nword ::= [a-c]+ | "cc"{2}'
    grammar = walker.compiler.compile(translate_gbnf(text), frozenset([EOS]))
    accepted = [output for output in SHORT_TEXTS if walker.accepts(grammar, output)]
    assert accepted == list(filter(oracle(text), SHORT_TEXTS))

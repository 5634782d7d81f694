import lark
import pytest

from engine.errors import RequestError
from engine.grammar.limits import MAX_PADDING

SELECT = """
start: select_statement
select_statement: "SELECT" column "from" table "where" condition
column: "col_1" | "col_2"
table: "table_1" | "table_2"
condition: column "=" number
number: "1" | "2"
"""
ARITHMETIC = """
?start: sum
?sum: atom | sum "+" atom -> add | sum "-" atom -> subtract
?atom: NUMBER | "-" atom -> negate | "(" sum ")"
%import common.NUMBER
%import common.WS_INLINE
%ignore WS_INLINE
"""
JSON = r"""
start: value
?value: "{" [pair ("," pair)*] "}" | "[" _list{value, ","}? "]" | ESCAPED_STRING | SIGNED_NUMBER
      | "true"i | null
pair: ESCAPED_STRING ":" value
!null.2: "null"
_list{item, separator}: item (separator item)*
%import common (ESCAPED_STRING, SIGNED_NUMBER, WS)
%ignore WS
"""
CALLS = """
start: NAME "(" (STRING | DEC_NUMBER) ~ 0..2 ")"
%import python (NAME, STRING)
%import common.INT -> DEC_NUMBER
%ignore " "
"""
COMMENTS = """
start: (KEY "=" QUOTED _END)~1..2
KEY.3: ("a".."f")~1..3
%extend KEY: "zz"
QUOTED: /'.*?'/
_END: "."
%override _END: ";"
%import common (C_COMMENT, WS)
%ignore C_COMMENT
%ignore WS
"""
LINES = r"""
start: (INT "," INT NEWLINE)~2 "a" "\n" " b"
%import common (INT, NEWLINE, WS)
%ignore WS
"""


@pytest.mark.parametrize(
    ("text", "example"),
    [
        (SELECT, "SELECTcol_1fromtable_2wherecol_2=1"),
        (ARITHMETIC, "(1.5 + -2) - 3e4"),
        (JSON, '{"a\\"b": [1, TRUE, null, "\\\\"],\n "": {}}'),
        (CALLS, "print( 'it\\'s' 12)"),
        (COMMENTS, "ab = 'x' /* a * note */ ;\nzz='';"),
        (LINES, "1, 2\n 3 ,4\na\n b"),
    ],
    ids=["select", "arithmetic", "json", "calls", "comments", "lines"],
)
def test_lark_parses_every_output_and_its_example_is_allowed(walker, text, example):
    grammar, parser = walker.grammar(grammar=text), lark.Lark(text)
    parser.parse(example)
    assert walker.accepts(grammar, example)
    for output in walker.outputs(grammar, favour="*'=;" if text == COMMENTS else "\"'}])("):
        parser.parse(output)


def test_a_lazy_terminal_ends_at_its_first_match(walker):
    grammar = walker.grammar(grammar='start: /".*?"/')
    assert walker.accepts(grammar, '"a"')
    assert not walker.accepts(grammar, '"a"b"')


@pytest.mark.parametrize("ignored", ['" "', "/ +/"])
def test_ignored_whitespace_is_bounded(walker, ignored):
    grammar = walker.grammar(grammar=f'start: "a" "b"\n%ignore {ignored}')
    assert walker.accepts(grammar, "a" + " " * MAX_PADDING + "b")
    assert not walker.accepts(grammar, "a" + " " * (MAX_PADDING + 1) + "b")


def test_many_optional_items_in_a_rule_compile(walker):
    items = " ".join(f'["<{index}>"]' for index in range(60))
    assert walker.accepts(walker.grammar(grammar=f"start: {items}"), "<3><41>")


def test_gbnf_is_taken_too(walker):
    grammar = walker.grammar(grammar='root ::= "id " digit+\ndigit ::= [0-9]')
    assert walker.accepts(grammar, "id 42")
    assert not walker.accepts(grammar, "id x")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('start: "a" (', "malformed"),
        ("start: thing", "thing"),
        ('begin: "a"', "no definition of start"),
        ("start: INDENT\n%declare INDENT", "no definition of INDENT"),
        ("start: /a(?!b)/", "lookaround"),
        ('start: "a" start', "never ends"),
        ('start: "a" | "b" loop\nloop: "(" loop ")"', "rule loop"),
        ('start: "a" | "b" NOTHING\nNOTHING: /[^\\s\\S]/', "terminal NOTHING"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(walker, text, cause):
    with pytest.raises(RequestError, match=cause):
        walker.grammar(grammar=text)


@pytest.mark.parametrize("module", [".words", "words", ".common"])
def test_import_reads_no_file(walker, tmp_path, monkeypatch, module):
    (tmp_path / f"{module.lstrip('.')}.lark").write_text('WORD: "local"')
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match="reads no files"):
        type(walker)().grammar(grammar=f"start: WORD\n%import {module}.WORD")

import re

import pytest

from engine.errors import RequestError


@pytest.mark.parametrize(
    "pattern",
    [
        r"\d{3}-\d{4}",
        r"^\w{1,6}\Z",
        r"\S\W\D\s",
        r"[^\s\d]{4}",
        r"[^\W\d]{3}",
        r"[a&&b]{4}[x~~y||]",
        r"a{,3}/b\/c\<{",
        r"(?i)ab(?-i:c)(?P<d>é|€)",
        r"(?x) a \  b  # spaced",
        r"(?s:.).[\u0100-\uffff]",
        r"(a|)b*?",
        "",
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_outputs_match_under_pythons_re(walker, pattern):
    for text in walker.outputs(walker.grammar(regex=pattern), 40):
        assert re.fullmatch(pattern, text), text


@pytest.mark.parametrize(
    ("pattern", "text", "accepted"),
    [
        (r"\w+", "été_1", True),
        (r"\w+", "e\u0301", False),
        (r"\d", "٣", False),
        (r"\S", "\x1c", False),
        (r"[a&&b]", "&", True),
        (r"(?i)ab", "aB", True),
        (r"a.", "a\n", False),
        (r"\p{Greek}+", "αβ", True),
        (r"(?<n>\p{Lu})\PL[^\p{L}][(?<a]", "A12<", True),
        (r"[(?<a]\p{L}", "Pa", False),
        (r"\p{L}\S", "a\x1c", False),
        (r"\\p{2}", "\\pp", True),
        (re.compile("ab", re.IGNORECASE), "AB", True),
    ],
)
def test_classes_and_flags_mean_what_they_do_in_python(walker, pattern, text, accepted):
    assert walker.accepts(walker.grammar(regex=pattern), text) == accepted


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(ab", "missing \\)"),
        ("a(?=b)", "lookaround"),
        (r"\bword", "word boundary"),
        (r"(a)\1", "backreference"),
        ("a++", "possessive"),
        (r"a[^\s\S]", "no output matches"),
        ("a\ud800", "regex is refused"),
    ],
)
def test_a_pattern_that_cannot_be_enforced_is_refused_with_its_cause(walker, pattern, cause):
    with pytest.raises(RequestError, match=cause):
        walker.grammar(regex=pattern)


def test_choices_are_literal_and_may_start_one_another(walker):
    choices = ["a", "a.*", 'say "é"\n', "\\/\x7f\0", ""]
    assert set(walker.outputs(walker.grammar(choice=choices), 60, favour="")) == set(choices)

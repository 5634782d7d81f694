"""What a schema asks of a string, as a terminal for that string written without quotes."""

import re

from engine.grammar.alternatives import Alternative
from engine.grammar.builder import ANYTHING
from engine.grammar.regex import literal

_DAY = "(?:0[1-9]|[12][0-9])"
_DATE = f"[0-9]{{4}}-(?:(?:0[1-9]|1[0-2])-{_DAY}|(?:0[13-9]|1[0-2])-30|(?:0[13578]|1[02])-31)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_SPAN = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_PERIOD = "(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_ATOM = "[A-Za-z0-9!#%&'*+=?_`{|}~-]+"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_SHORT_IPV6 = "|".join(
    (f"(?:{_GROUP}:){{{before}}}:" if before else "::")
    + (f"(?:{_GROUP}(?::{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
)
_PLAIN = rf"(?:[A-Za-z0-9._~!\x24&'()*+,;=-]|%{_HEX}{{2}})"
_SEGMENT = f"(?:{_PLAIN}|[:@])"
_AUTHORITY = f"(?:(?:{_PLAIN}|:)*@)?{_PLAIN}*(?::[0-9]*)?"
_PATH = rf"(?:\/{_SEGMENT}*)*"
_QUERY = rf"(?:{_SEGMENT}|[\/?])*"
# The same formats that llguidance enforces in JSON, where it keeps its patterns to itself.
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:{_PERIOD}(?:{_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": f"(?:{_GROUP}:){{7}}{_GROUP}|{_SHORT_IPV6}",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(?:\/\/{_AUTHORITY}{_PATH}|\/?(?:{_SEGMENT}+{_PATH})?)"
    rf"(?:\?{_QUERY})?(?:#{_QUERY})?",
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
}


def string_terminal(alternative: Alternative) -> str:
    demands = [f"/{_FORMATS[name]}/" for name in alternative.values("format")]
    demands += map(_search, alternative.values("pattern"))
    if alternative.enum is not None:
        demands.append(f"({' | '.join(literal(v) for v in alternative.enum if type(v) is str)})")
    least = max(alternative.values("minLength"), default=0)
    most = min(alternative.values("maxLength"), default="")
    if least or most != "":
        demands.append(f"/(?s:.{{{least},{most}}})/")
    return " & ".join(demands) or ANYTHING


def _search(pattern: str) -> str:
    """A pattern may match anywhere. One with an anchor is held to that end in all its branches."""
    before = "" if re.search(r"(?<!\[)\^", pattern) else ANYTHING
    after = "" if "$" in pattern else ANYTHING
    return f"({before} /{pattern or '(?:)'}/ {after})"

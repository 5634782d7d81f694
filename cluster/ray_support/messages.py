"""Ray's errors come as paragraphs and tracebacks, and a command that fails says one line."""

import re

LONGEST = 400


def gist(error: BaseException | str) -> str:
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip()
    if alerts := re.findall(r"\[ALERT\].*? : (.+)", text):  # HAProxy's; the first is the cause.
        return alerts[0][:LONGEST]
    if raised := re.findall(r"^[\w.]*(?:Error|Exception)\b.*: .+", text, re.MULTILINE):
        return raised[-1][:LONGEST]
    return re.split(r"\n|\. ", text)[0][:LONGEST] or type(error).__name__

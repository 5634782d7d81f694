"""What the parts of `quire doctor` report."""

MIB = 2**20
GIB = 2**30
MOST_RANKS = 64
OK = "ok"
NOTE = "note"
FAIL = "FAIL"
Finding = tuple[str, str, str]  # Verdict, subject, and what was found or what to do.

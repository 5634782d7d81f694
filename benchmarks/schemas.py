"""How many JSON schemas compile, and whether their masks admit just the valid instances.

    python -m benchmarks.schemas FILE.jsonl [--model NAME] [--verbose]

A line of the file is `{"name", "schema", "tests": [{"valid", "data"}]}`, as in MaskBench.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from engine.errors import RequestError
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.cursor import Grammar, fill_masks
from engine.params import StructuredOutputsParams


def follow(grammar: Grammar, tokens: list[int], vocab_size: int) -> tuple[bool, int]:
    """Whether the masks let `tokens` through as a whole output, and how many of them they force."""
    cursor, forced = grammar.cursor(), 0
    mask = np.empty((1, -(-vocab_size // 32)), np.int32)
    for token in tokens:
        fill_masks([cursor], [False], mask)
        if cursor.is_finished or cursor.error or not mask[0, token >> 5] >> (token & 31) & 1:
            return False, forced
        forced += cursor.forced_tokens()[:1] == [token]
        cursor.advance(token)
    return cursor.is_complete, forced


def measure(cases: Iterable[dict[str, Any]], tokenizer: Tokenizer) -> tuple[Counter, list[str]]:
    """Counts over all cases, and a line on each refusal or wrong verdict."""
    size = tokenizer.get_vocab_size()
    compiler = GrammarCompiler(tokenizer.to_str(), size)
    counts: Counter[str] = Counter()
    notes = []
    for case in cases:
        counts["schemas"] += 1
        try:
            text = compiler.translate(StructuredOutputsParams(json=json.dumps(case["schema"])))
        except RequestError as error:
            notes.append(f"{case['name']}: {error}")
            continue
        counts["compiled"] += 1
        grammar = compiler.compile(text, frozenset())
        for test in case["tests"]:
            instance = json.dumps(test["data"], ensure_ascii=False)
            tokens = tokenizer.encode(instance, add_special_tokens=False).ids
            accepted, forced = follow(grammar, tokens, size)
            label = "valid" if test["valid"] else "invalid"
            counts[label] += 1
            if accepted != test["valid"]:
                verdict = f"{label} {'accepted' if accepted else 'refused'}"
                counts[verdict] += 1
                notes.append(f"{case['name']}: {verdict}: {instance:.300}")
            elif accepted:
                counts.update(tokens=len(tokens), forced=forced)
    return counts, notes


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", help="schemas and their instances, as JSON lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--verbose", action="store_true", help="list refusals and wrong verdicts")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model).backend_tokenizer
    with open(args.file, encoding="utf-8") as lines:
        counts, notes = measure((json.loads(line) for line in lines if line.strip()), tokenizer)
    if args.verbose:
        print(*notes, sep="\n")
    for part, whole in (
        ("compiled", "schemas"),
        ("valid refused", "valid"),
        ("invalid accepted", "invalid"),
        ("forced", "tokens"),
    ):
        share = counts[part] / max(counts[whole], 1)
        print(f"{part:17}{counts[part]:7} of {counts[whole]:6}  {share:6.1%}")


if __name__ == "__main__":
    main()

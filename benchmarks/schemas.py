"""How many JSON schemas compile, and whether their masks admit just the valid instances.

    python -m benchmarks.schemas FILE.jsonl [--model NAME] [--verbose] [--generate N]

A line of the file is `{"name", "schema", "tests": [{"valid", "data"}]}`, as in MaskBench.
With `--generate`, the model also writes an instance of N schemas, with and without jump-forward.
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from tokenizers import Tokenizer

from engine.errors import RequestError
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.cursor import Grammar
from engine.grammar.masks import MaskTable
from engine.params import SamplingParams, StructuredOutputsParams

SHORT_SCHEMA = 800  # Characters, so that reading the prompts is not most of the time.


def follow(grammar: Grammar, tokens: list[int], vocab_size: int) -> tuple[bool, int]:
    """Whether the masks let `tokens` through as a whole output, and how many of them they force."""
    cursor = grammar.cursor()
    forced = 0
    table = MaskTable(1, vocab_size)
    for token in tokens:
        table.clear()
        table.add([cursor], [False])
        mask = table.masks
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


def generate(cases: Iterable[dict[str, Any]], model: str, count: int) -> None:
    """Greedy outputs for the first `count` short schemas that compile."""
    from engine import LLM

    with LLM(model, enable_prefix_caching=False) as llm:
        chats: list[list[dict[str, str]]] = []
        constraints = []
        for schema in (json.dumps(case["schema"]) for case in cases):
            if len(chats) == count or len(schema) > SHORT_SCHEMA:
                continue
            chat = [{"role": "user", "content": f"Write an example for this JSON schema: {schema}"}]
            output = StructuredOutputsParams(json=schema)
            with suppress(RequestError):
                trial = SamplingParams(max_tokens=1, structured_outputs=output)
                llm.generate("JSON:", trial, use_tqdm=False)
                chats.append(chat)
                constraints.append(output)
        # Asking for scores turns jump-forward off.
        for label, logprobs in (("jumping", None), ("stepping", 0)):
            params = [
                SamplingParams(
                    max_tokens=128, temperature=0, logprobs=logprobs, structured_outputs=output
                )
                for output in constraints
            ]
            llm.chat(chats, params, use_tqdm=False)  # The matchers build their tables on first use.
            before = llm.get_stats()
            start = time.perf_counter()
            # One at a time, since a batch lasts as long as its longest output.
            pairs = zip(chats, params, strict=True)
            results = [llm.chat(chat, each, use_tqdm=False)[0] for chat, each in pairs]
            seconds = time.perf_counter() - start
            after = llm.get_stats()
            tokens = sum(len(result.outputs[0].token_ids) for result in results)
            print(f"{label}: {tokens} tokens for {len(chats)} schemas in {seconds:.2f} s")
            if forced := after.forced_tokens - before.forced_tokens:
                _print_share("  forced", forced, tokens)
                _print_share("  saved a step", after.jumped_tokens - before.jumped_tokens, forced)


def _print_share(label: str, part: int, whole: int) -> None:
    print(f"{label:17}{part:7} of {whole:6}  {part / max(whole, 1):6.1%}")


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", help="schemas and their instances, as JSON lines")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--verbose", action="store_true", help="list refusals and wrong verdicts")
    parser.add_argument("--generate", type=int, default=0, metavar="N")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model).backend_tokenizer
    with open(args.file, encoding="utf-8") as lines:
        cases = [json.loads(line) for line in lines if line.strip()]
    counts, notes = measure(cases, tokenizer)
    if args.verbose:
        print(*notes, sep="\n")
    for part, whole in (
        ("compiled", "schemas"),
        ("valid refused", "valid"),
        ("invalid accepted", "invalid"),
        ("forced", "tokens"),
    ):
        _print_share(part, counts[part], counts[whole])
    if args.generate:
        generate(cases, args.model, args.generate)


if __name__ == "__main__":
    main()

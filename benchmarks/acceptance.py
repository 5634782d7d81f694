"""How many of a real drafter's guesses hold, and what that gains. It can train a head first.

python -m benchmarks.acceptance MODEL SMALLER_MODEL
python -m benchmarks.acceptance MODEL FOLDER --train 120
"""

import argparse
import json
import time
from itertools import product
from pathlib import Path
from typing import Any

import torch

from benchmarks import eagle_training
from benchmarks.speculation import fixed_length
from benchmarks.subjects import setting
from engine import LLM, SamplingParams

# The head is trained on neither these questions nor their subjects.
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
    "What were the causes of the French Revolution?",
    "Write an email that asks a landlord to repair a heater.",
    "How do vaccines work?",
    "A train goes 120 km in 90 minutes. Work out its speed step by step.",
]
FORMS = [
    "Explain {}.", "Write a poem about {}.", "Write a story that involves {}.",
    "List five facts about {}.", "What is the history of {}?", "Give me advice about {}.",
    "Write a letter to a friend about {}.", "Write Python code that has to do with {}.",
    "Make up a maths problem about {}, and solve it.", "What are the pros and cons of {}?",
]  # fmt: skip
SUBJECTS = [
    "volcanoes", "chess", "sorting", "banking", "gardening", "Rome", "electricity", "jazz",
    "cooking", "databases", "sleep", "football", "climate", "travel", "photography", "democracy",
    "dogs", "rockets", "languages", "bridges", "oceans", "taxes", "painting", "genetics", "cars",
    "friendship", "strings", "fractions", "marketing", "forests", "exercise", "the internet",
    "Egypt", "coffee", "gravity", "school", "films", "renting", "robots", "the heart",
]  # fmt: skip
TEXT_TOKENS = 192
HEAD_VOCABULARY = 8192


def as_chats(questions: list[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": question}] for question in questions]


def own_answers(llm: LLM, count: int) -> torch.Tensor:
    """About so many chats, each cut to one length."""
    questions = [form.format(subject) for form, subject in product(FORMS, SUBJECTS)][:count]
    params = SamplingParams(
        n=count // len(questions), temperature=0.8, max_tokens=TEXT_TOKENS, ignore_eos=True
    )
    results = llm.chat(as_chats(questions), params, use_tqdm=False)
    texts = [each.prompt_token_ids + one.token_ids for each in results for one in each.outputs]
    return torch.tensor([text[:TEXT_TOKENS] for text in texts])


def measure(llm: LLM, temperature: float, max_tokens: int) -> dict[str, Any]:
    """One request at a time."""
    params = SamplingParams(temperature=temperature, seed=0, max_tokens=max_tokens)
    before = llm.get_stats()
    start = time.perf_counter()
    for chat in as_chats(QUESTIONS):
        llm.chat(chat, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    after = llm.get_stats()
    tokens = after.generated_tokens - before.generated_tokens
    return {
        "temperature": temperature,
        "guesses": after.draft_tokens - before.draft_tokens,
        "held": after.accepted_tokens - before.accepted_tokens,
        "tokens_a_step": round(tokens / (after.steps - before.steps), 2),
        "ms_a_token": round(1e3 * seconds / tokens, 3),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafter", help="a smaller model, or an EAGLE-3 head")
    parser.add_argument("--train", type=float, metavar="SECONDS", help="make that head first")
    parser.add_argument("--texts", type=int, default=8000, help="to train on")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--set", type=setting, action="append", default=[], metavar="NAME=VALUE")
    options = parser.parse_args()
    settings = {"max_model_len": 512, "num_gpu_blocks_override": 16384} | dict(options.set)

    def report(name: str, llm: LLM) -> None:
        measure(llm, temperature=0, max_tokens=2)
        for temperature in (0, 0.7):
            figures = measure(llm, temperature, options.max_tokens)
            print(json.dumps({"drafts": name} | figures), flush=True)

    with LLM(options.model, **settings) as llm:
        report("none", llm)
        texts = own_answers(llm, options.texts) if options.train else None
    if texts is not None:
        sizes = {"seconds": options.train, "vocab_size": HEAD_VOCABULARY, "batch": options.batch}
        trained = eagle_training.train(options.model, texts, Path(options.drafter), **sizes)
        print(json.dumps(trained), flush=True)
    for name, length in {"three": fixed_length(3), "measured": {}}.items():
        config = {"model": options.drafter} | length
        with LLM(options.model, speculative_config=config, **settings | {"max_num_seqs": 8}) as llm:
            report(name, llm)


if __name__ == "__main__":
    main()

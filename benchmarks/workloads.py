"""The offline workloads: batches of random prompts, none of which is ever used twice."""

import random
from typing import Any

Batch = list[tuple[list[int], dict[str, Any]]]  # (prompt, sampling settings)
NAMES = (
    *("single", "few", "some", "short", "mixed", "rag", "long"),
    *("mixed_logprobs", "scoring", "fanout", "prefixed", "choices", "questions"),
)
SAMPLED = {"temperature": 0.7, "top_p": 0.95}
ORDINARY_IDS = 128000  # Llama's special tokens come after these.
WARM_UP_TOKENS = 20_000  # Of prompts. A warm-up is the start of its workload, with short outputs.
WARM_UP_OUTPUT = 32


class Workloads:
    def __init__(self, vocab_size: int) -> None:
        self._ids = range(min(vocab_size, ORDINARY_IDS))
        self._random = random.Random(1)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(self._ids, k=length)

    def batch(self, name: str) -> Batch:
        return getattr(self, name)()

    def warm_up(self, name: str) -> Batch:
        batch: Batch = []
        tokens = 0
        for prompt, settings in self.batch(name):
            if tokens < WARM_UP_TOKENS:
                output = min(settings["max_tokens"], WARM_UP_OUTPUT)
                batch.append((prompt, settings | {"max_tokens": output}))
                tokens += len(prompt)
        return batch

    def single(self) -> Batch:
        return [(self.prompt(128), {"temperature": 0, "max_tokens": 256})]

    def few(self) -> Batch:
        return self._alike(requests=8, prompt=128, output=256)

    def some(self) -> Batch:
        return self._alike(requests=48, prompt=512, output=256)

    def short(self) -> Batch:
        return self._varied(requests=1024, shrink=4)

    def mixed(self) -> Batch:
        return self._varied(requests=512, shrink=1)

    def rag(self) -> Batch:
        return self._alike(requests=24, prompt=8000, output=128)

    def long(self) -> Batch:
        return self._alike(requests=2, prompt=30_000, output=128)

    def mixed_logprobs(self) -> Batch:
        return [(prompt, settings | {"logprobs": 5}) for prompt, settings in self.mixed()]

    def scoring(self) -> Batch:
        settings = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 5}
        return [(self.prompt(2048), settings) for _ in range(32)]

    def fanout(self) -> Batch:
        return [(self.prompt(2048), SAMPLED | {"n": 32, "max_tokens": 128}) for _ in range(8)]

    def prefixed(self) -> Batch:
        """Half of `short`, behind one system prompt of 2,048 tokens."""
        prefix = self.prompt(2048)
        return [(prefix + own, settings) for own, settings in self._varied(requests=512, shrink=4)]

    def choices(self) -> Batch:
        """64 questions of 1,024 tokens, each with four answers of 8."""
        settings = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 1}
        questions = [self.prompt(1024) for _ in range(64)]
        return [(question + self.prompt(8), settings) for question in questions for _ in range(4)]

    def questions(self) -> Batch:
        """`choices` with one answer to each question, which is the least that it could cost."""
        return self.choices()[::4]

    def _alike(self, *, requests: int, prompt: int, output: int) -> Batch:
        return [(self.prompt(prompt), SAMPLED | {"max_tokens": output}) for _ in range(requests)]

    def _varied(self, *, requests: int, shrink: int) -> Batch:
        """100 to 1,024 tokens in and as many out, divided by `shrink`. The lengths never change."""
        lengths = random.Random(0)
        batch: Batch = []
        for _ in range(requests):
            prompt = lengths.randint(100, 1024) // shrink
            output = lengths.randint(100, 1024) // shrink
            batch.append((self.prompt(prompt), SAMPLED | {"max_tokens": output}))
        return batch

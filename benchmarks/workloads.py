"""The offline workloads: batches of random prompts, none of which is ever used twice."""

import random
from typing import Any

Batch = list[tuple[list[int], dict[str, Any]]]  # (prompt, sampling settings)
NAMES = ("mixed", "mixed_logprobs", "single", "scoring", "fanout", "prefixed", "choices")
SAMPLED = {"temperature": 0.7, "top_p": 0.95}


class Workloads:
    def __init__(self, vocab_size: int) -> None:
        self._ids = range(min(vocab_size, 128000))
        self._random = random.Random(1)

    def prompt(self, length: int) -> list[int]:
        return self._random.choices(self._ids, k=length)

    def mixed(self, shrink: int = 1) -> Batch:
        """512 requests, with 100 to 1,024 tokens in and as many out."""
        lengths = random.Random(0)
        pairs = [(lengths.randint(100, 1024), lengths.randint(100, 1024)) for _ in range(512)]
        return [(self.prompt(i // shrink), SAMPLED | {"max_tokens": o // shrink}) for i, o in pairs]

    def mixed_logprobs(self, shrink: int = 1) -> Batch:
        return [(prompt, settings | {"logprobs": 5}) for prompt, settings in self.mixed(shrink)]

    def mixed_short(self, shrink: int = 1) -> Batch:
        return self.mixed(4 * shrink)

    def prefixed(self, shrink: int = 1) -> Batch:
        """`mixed_short` behind one system prompt of 2,048 tokens."""
        prefix = self.prompt(2048)
        return [(prefix + prompt, settings) for prompt, settings in self.mixed_short(shrink)]

    def single(self) -> Batch:
        return [(self.prompt(128), {"temperature": 0, "max_tokens": 256})]

    def scoring(self) -> Batch:
        settings = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 5}
        return [(self.prompt(2048), settings) for _ in range(32)]

    def fanout(self) -> Batch:
        return [(self.prompt(2048), SAMPLED | {"n": 32, "max_tokens": 128}) for _ in range(8)]

    def choices(self) -> Batch:
        """64 questions of 1,024 tokens, each with four answers of 8."""
        settings = {"temperature": 0, "max_tokens": 1, "prompt_logprobs": 1}
        questions = [self.prompt(1024) for _ in range(64)]
        return [(question + self.prompt(8), settings) for question in questions for _ in range(4)]

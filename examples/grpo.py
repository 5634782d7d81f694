"""Trains a model by GRPO to answer in digits, with Quire for the rollouts.

Alone, it runs an `LLM` in this process, in turns with the trainer. With --server, the server goes
on sampling during each training step, and its running requests are kept through each update.
"""

import argparse
import os
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine import LLM, AdminClient, GroupSender, SamplingParams

QUESTIONS = 2  # In a step.
SAMPLING: dict[str, Any] = {"n": 8, "max_tokens": 8, "temperature": 1.0, "logprobs": 0}
UNFILTERED: dict[str, Any] = {"top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
LEARNING_RATE = 2e-5
CLIP = 0.2


class Rollout(NamedTuple):
    text: str
    token_ids: list[int]
    logprobs: list[float]  # Under the weights that sampled each token.
    oldest_version: int


Groups = list[tuple[list[int], list[Rollout]]]  # Each prompt with its answers.


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def questions(model: str) -> Iterator[list[list[int]]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    rng = random.Random(0)
    while True:
        sums = [f"Q: {rng.randrange(50)} + {rng.randrange(50)}?\nA:" for _ in range(QUESTIONS)]
        yield tokenizer(sums).input_ids


def in_process(model: str, policy: Any) -> Iterator[Groups]:
    """Each time that it is resumed, the policy has taken a step."""
    with LLM(model, max_model_len=64, num_gpu_blocks_override=256) as llm:
        for seed, prompts in enumerate(questions(model)):
            results = llm.generate(prompts, SamplingParams(seed=seed, **SAMPLING), use_tqdm=False)
            yield [(each.prompt_token_ids, list(map(from_llm, each.outputs))) for each in results]
            llm.update_weights(policy.state_dict())


def from_llm(output: Any) -> Rollout:
    scored = zip(output.logprobs, output.token_ids, strict=True)
    logprobs = [entry[token].logprob for entry, token in scored]
    return Rollout(output.text, output.token_ids, logprobs, output.token_versions[0])


def on_server(model: str, policy: Any, url: str, key: str) -> Iterator[Groups]:
    """The next step's rollouts are sampled while this step trains."""
    admin = AdminClient(url, key)
    http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=None)

    def sample(seed: int, prompts: list[list[int]]) -> Groups:
        body = SAMPLING | UNFILTERED | {"prompt": prompts, "seed": seed, "return_token_ids": True}
        choices = http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
        rollouts = list(map(from_server, choices))
        n = SAMPLING["n"]
        return [(prompt, rollouts[at * n :][:n]) for at, prompt in enumerate(prompts)]

    with http, ThreadPoolExecutor(1) as thread, GroupSender(admin, backend="gloo") as sender:
        batches = enumerate(questions(model))
        coming = thread.submit(sample, *next(batches))
        for batch in batches:
            groups = coming.result()
            coming = thread.submit(sample, *batch)
            yield groups
            admin.pause_generation(mode="keep", clear_cache=False)
            sender.send(policy.named_parameters())
            admin.resume_generation()


def from_server(choice: dict[str, Any]) -> Rollout:
    logprobs = choice["logprobs"]["token_logprobs"]
    return Rollout(choice["text"], choice["token_ids"], logprobs, choice["token_versions"][0])


def loss(policy: Any, prompt: list[int], rollouts: list[Rollout]) -> torch.Tensor:
    """PPO's clipped objective, with each answer's advantage over the others to its prompt."""

    def padded(rows: list[list[Any]]) -> torch.Tensor:
        tensors = [torch.tensor(row, device=policy.device) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

    rewards = torch.tensor([reward(each.text) for each in rollouts], device=policy.device)
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None]
    tokens = padded([prompt + each.token_ids for each in rollouts])
    answers = tokens[:, len(prompt) :]
    logits = policy(tokens[:, :-1], logits_to_keep=answers.shape[1]).logits
    logprobs = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
    ratios = (logprobs - padded([each.logprobs for each in rollouts])).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    return -gains[padded([[True] * len(each.token_ids) for each in rollouts])].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--server", metavar="URL", help="On this machine, with $QUIRE_ADMIN_KEY.")
    options = parser.parse_args()
    policy = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    if options.server:
        source: Any = on_server(
            options.model, policy, options.server, os.environ["QUIRE_ADMIN_KEY"]
        )
    else:
        source = in_process(options.model, policy)
    with closing(source):
        for step in range(options.steps):
            groups = next(source)
            for prompt, rollouts in groups:
                loss(policy, prompt, rollouts).backward()
            optimizer.step()
            optimizer.zero_grad()
            answers = [each for _, rollouts in groups for each in rollouts]
            mean = sum(reward(each.text) for each in answers) / len(answers)
            oldest = min(each.oldest_version for each in answers)
            print(f"step {step}: reward {mean:.3f}, from version {oldest}", flush=True)


if __name__ == "__main__":
    main()

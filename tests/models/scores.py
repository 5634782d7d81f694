"""Compare the scores that `LLM` returns with uncached passes of transformers."""

import torch

from engine import LLM, SamplingParams
from tests.models.harness import TOLERANCE, load_reference, random_tokens, reference_logits

CANDIDATES = 255


def generate(llm, prompts, **overrides):
    """Generate with scores for most of the vocabulary at every position."""
    settings = {"max_tokens": 8, "ignore_eos": True, "temperature": 0.0}
    settings |= {"logprobs": CANDIDATES, "prompt_logprobs": CANDIDATES}
    prompts = [{"prompt_token_ids": prompt} for prompt in prompts]
    return llm.generate(prompts, SamplingParams(**settings | overrides), use_tqdm=False)


def expected_scores(model, prompt, generated):
    """Logprobs for the prompt's tokens but the first, and for the generated ones."""
    tokens = prompt + generated
    if "long_factor" in (getattr(model.config, "rope_parameters", None) or {}):
        # The length decides the regime, so each token needs a pass of its own.
        steps = [
            reference_logits(model, tokens[:end])[-1] for end in range(len(prompt), len(tokens))
        ]
        logits = torch.cat([reference_logits(model, prompt)[:-1], torch.stack(steps)])
    else:
        logits = reference_logits(model, tokens[:-1])
    return logits.log_softmax(-1).cpu().split([len(prompt) - 1, len(generated)])


def as_table(scores, like):
    """Logprobs as a tensor shaped `like`, with NaN for the tokens that were not listed."""
    table = torch.full_like(like, torch.nan)
    for row, listed in zip(table, scores, strict=True):
        row[list(listed)] = torch.tensor([score.logprob for score in listed.values()])
    assert (table.isfinite().sum(1) >= CANDIDATES).all()
    return table


def worst_error(outputs, model):
    """The largest error of any score in the outputs."""
    pairs = []
    for output in outputs:
        for choice in output.outputs:
            prompt, generated = expected_scores(model, output.prompt_token_ids, choice.token_ids)
            pairs.append((choice.logprobs, generated))
        if output.prompt_logprobs is not None:
            pairs.append((output.prompt_logprobs[1:], prompt))
    errors = torch.cat([as_table(scores, expected) - expected for scores, expected in pairs])
    return errors.nan_to_num(0).abs().max().item()


def assert_right_when_crowded(folder, **settings):
    """On a CPU, through chunks, decodes, choices, cache hits and preemption."""
    stem = random_tokens(40)
    settings |= {"device": "cpu", "skip_tokenizer_init": True, "max_logprobs": CANDIDATES}
    small = {"max_num_batched_tokens": 24, "block_size": 4, "num_gpu_blocks_override": 24}
    with LLM(folder, max_model_len=80, **settings | small) as llm:
        outputs = generate(llm, [stem], n=2, temperature=1.0, seed=0)
        outputs += generate(llm, [stem + stem[:5]])
        assert outputs[-1].num_cached_tokens >= 36
        outputs += generate(
            llm, [random_tokens(size, size) for size in range(8, 14)], max_tokens=24
        )
        stats = llm.get_stats()
    assert stats.preemptions > 0
    assert stats.free_pages == stats.pages
    assert worst_error(outputs, load_reference(folder)) < TOLERANCE

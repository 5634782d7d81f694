"""Prints the seconds that reading a shape's weights and KV would take in an offline workload.

It needs no GPU. All requests are taken to decode together, and tokens to pick their experts evenly.
A prompt counts only as one reading of the weights a step, so prefill's arithmetic is not in it.
"""

import argparse

import numpy as np
import torch

from benchmarks.shapes import SHAPE_HELP, Shape
from benchmarks.workloads import Batch, Workloads
from engine.arithmetic import ceil_div
from engine.frontend.model_info import TOKEN_BUDGETS
from engine.kernels.ops import Ops
from engine.models.decoder import Decoder
from engine.models.parallel import Group
from engine.protocol.spec import AttentionSpec

BYTES_A_SECOND = 3.02e12  # A copy's on an H100.
ALIKE = ("single", "few", "some", "rag", "long")  # Workloads whose requests have one length.


def weight_bytes(decoder: Decoder, tokens: int) -> float:
    """What a step of so many tokens reads."""
    spec = decoder.spec
    mixture = next(iter(spec.mixtures), None)
    chosen = 1 - (1 - mixture.top_k / mixture.experts) ** tokens if mixture else 1
    total = 0.0
    for weight in decoder.shard.weights:
        is_table = weight.shape[0] == spec.vocab_size and weight is not decoder.head
        share = 0 if is_table else chosen if len(weight.shape) == 3 else 1
        total += share * sum(tensor.nbytes for tensor in weight.tensors)
    return total


def kv_bytes(mixer: AttentionSpec, lengths: np.ndarray) -> float:
    """What one layer reads for a decode at each of those lengths, in 16 bits."""
    read = np.minimum(lengths, mixer.window or lengths)
    if pattern := mixer.pattern:  # An old block is read if any head of a KV head sees it.
        heads = mixer.heads // mixer.kv_heads if pattern.head_step else 1
        old = np.maximum(lengths - pattern.latest * pattern.size, 0)
        read = read - old * (1 - min(heads / pattern.stride, 1))
    return 2 * mixer.cache(1, 1).token_elements * float(read.sum())


def seconds(decoder: Decoder, batch: Batch) -> float:
    prompt, settings = batch[0]
    budget = TOKEN_BUDGETS["cuda"]
    prompts = len(batch) * len(prompt)
    lengths = len(prompt) + np.arange(1, settings["max_tokens"])
    total = ceil_div(prompts, budget) * weight_bytes(decoder, min(prompts, budget))
    total += len(lengths) * weight_bytes(decoder, len(batch))
    total += len(batch) * sum(kv_bytes(mixer, lengths) for mixer in decoder.spec.attentions)
    return total / BYTES_A_SECOND


def least_seconds(shape: Shape) -> dict[str, float]:
    """By workload."""
    decoder = Decoder(shape.spec(), Ops(), Group(), "meta", torch.bfloat16, max_model_len=1)
    workloads = Workloads(shape.vocab_size)
    return {name: seconds(decoder, workloads.batch(name)) for name in ALIKE}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Shape.find, help=SHAPE_HELP)
    for name, least in least_seconds(parser.parse_args().shape).items():
        print(f"{name}: {least:.2f}")


if __name__ == "__main__":
    main()

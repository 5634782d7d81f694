"""LoRA adapters that PEFT makes and saves, and the scores that it gives with them."""

from pathlib import Path

import peft
import torch
import transformers

from tests.models.harness import distance
from tests.tiny import model_class

# Linear layers to transformers, and no products of their own to the engine.
OUT_OF_REACH = ("lm_head", "shared_expert_gate", "router", "input_mix_weight_up", ".gate")


def load_base(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return model_class(config).from_pretrained(folder, **options).eval()


def linears(model):
    kinds = torch.nn.Linear, transformers.Conv1D
    names = [name for name, module in model.named_modules() if isinstance(module, kinds)]
    if model.config.model_type == "nemotron_h":  # PEFT refuses this one.
        names = [name for name in names if not name.endswith("out_proj")]
    return [name for name in names if not any(f"{end}." in f"{name}." for end in OUT_OF_REACH)]


def adapt(base, *, seed=0, spread=0.1, **options):
    """By default on every linear layer. B is drawn too, since at zero it would show nothing."""
    model = load_base(base)
    options.setdefault("target_modules", linears(model))
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    generator = torch.Generator().manual_seed(seed)
    for name, weight in sorted(model.named_parameters()):
        if ".lora_" in name:
            weight.data.normal_(0, spread, generator=generator)
    return model.eval()


def save_adapter(base, folder, **options) -> Path:
    adapt(base, **options).save_pretrained(folder)
    return Path(folder)


def load_adapted(base, adapter):
    model = load_base(base)
    return peft.PeftModel.from_pretrained(model, adapter).eval() if adapter else model


@torch.no_grad()
def peft_scores(model, tokens):
    """The log-probability of each token but the first."""
    ids = torch.tensor([tokens])
    logprobs = model(input_ids=ids).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0]


def scores_of(result):
    """The same from the engine: the prompt's, if it has them, and then the output's."""
    (output,) = result.outputs
    rows = (result.prompt_logprobs or [None])[1:] + output.logprobs
    tokens = [*result.prompt_token_ids, *output.token_ids][-len(rows) :]
    return torch.tensor([row[token].logprob for row, token in zip(rows, tokens, strict=True)])


def error_of(result, model):
    """How far the engine's scores are from those of PEFT's `model`."""
    ours = scores_of(result)
    theirs = peft_scores(model, [*result.prompt_token_ids, *result.outputs[0].token_ids])
    return distance(ours, theirs[-len(ours) :])

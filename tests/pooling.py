"""Tiny embedding models and rerankers, in the files that sentence-transformers writes."""

import json

import tokenizers
import torch
import transformers

from tests.models.packing import read, write
from tests.tiny import BOS, save_tiny, tiny_tokenizer

PAIR_TEMPLATE = (
    '{% for message in messages if message.role == "system" %}{{ message.content }}: {% endfor %}'
    '{% for role in ["query", "document"] %}<|im_start|>'
    '{{ (messages | selectattr("role", "eq", role) | first).content }}<|im_end|>'
    "{% endfor %}Relevant?"
)
YES, NO = 285, 286


def add_modules(folder, *modules, **settings):
    """Each module is a class's name and its config, if it has one."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (name, config) in enumerate(modules, 1):
        listed.append({"path": f"{number}_{name}", "type": f"sentence_transformers.models.{name}"})
        if config is not None:
            (folder / f"{number}_{name}").mkdir(exist_ok=True)
            (folder / f"{number}_{name}/config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(settings))
    return folder


def save_embedder(folder, family="qwen3", **pooling):
    """As Qwen3-Embedding is: no head, no `model.` in its names, and a token after each text."""
    save_tiny(folder, family)
    tensors = read(folder)
    del tensors["lm_head.weight"]
    write(folder, {name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    tokenizer = tiny_tokenizer()
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {BOS}", special_tokens=[(BOS, 0)]
    )
    tokenizer.save_pretrained(folder)
    modules = ("Pooling", pooling or {"pooling_mode_lasttoken": True}), ("Normalize", None)
    return add_modules(folder, *modules, prompts={"query": "Query: ", "document": ""})


def save_reranker(folder, *, has_files=True):
    """As Qwen3-Reranker is: a language model that answers yes or no."""
    save_tiny(folder, "qwen3")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["yes", "no"])
    if has_files:
        tokenizer.chat_template = PAIR_TEMPLATE
        add_modules(folder, ("LogitScore", {"true_token_id": YES, "false_token_id": NO}))
    tokenizer.save_pretrained(folder)
    return folder


@torch.inference_mode()
def hidden_states(folder, tokens):
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    return model(torch.tensor([tokens])).last_hidden_state[0]

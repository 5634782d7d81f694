"""Tiny heads that draft for a tiny model, saved as their makers save them, each with a reference.

A reference takes a sequence and the guesses so far, and gives the logits of the next guess. It is
written from the heads' own source, in plain torch and with no cache.
"""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.tiny import COMMON, save_tiny

HIDDEN = COMMON["hidden_size"]
ONE_ATTENTION = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
ONE_MIXTURE = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
# The config of a model that has only the head's layers.
MTP_LAYERS = {
    "qwen3_5_text": ONE_ATTENTION,
    "qwen3_5_moe_text": ONE_ATTENTION,
    "qwen3_next": ONE_ATTENTION | {"mlp_only_layers": []},
    "nemotron_h": {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
    "deepseek_v3": ONE_MIXTURE,
    "glm4_moe": ONE_MIXTURE,
    "glm4_moe_lite": {"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]},
}


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def rms(x, weight, eps=1e-6):
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def drawn(seed, **shapes):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (len(shape) == 1) + 0.1 * torch.randn(shape, generator=generator)
        for name, shape in shapes.items()
    }


def add_mtp(folder, family):
    """Put a head into the checkpoint. transformers runs its layers as a model of their own."""
    target = load(folder)
    layers_folder = save_tiny(folder / "layers", family, seed=5, **MTP_LAYERS[family])
    layers = load(layers_folder).base_model
    own = drawn(6, embedding=(HIDDEN,), hidden=(HIDDEN,), join=(HIDDEN, 2 * HIDDEN))
    is_qwen = "qwen" in family
    if is_qwen:
        first, norm = "mtp.layers.0.", "mtp.norm"
        names = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"
    else:
        first = f"model.layers.{target.config.num_hidden_layers}."
        norm = f"{first}shared_head.norm"
        if family == "nemotron_h":
            first, norm = "mtp.layers.0.", "mtp.layers.1.final_layernorm"
        names = [first + name for name in ("enorm", "hnorm", "eh_proj")]

    stored = load_file(folder / "model.safetensors")
    for name, weight in zip(names, own.values(), strict=True):
        stored[f"{name}.weight"] = weight - float(is_qwen and weight.ndim == 1)
    for name, tensor in load_file(layers_folder / "model.safetensors").items():
        if ".layers." in name:
            number, rest = name.partition(".layers.")[2].split(".", 1)
            stored[(first if number == "0" else "mtp.layers.1.") + rest] = tensor
        elif ".norm" in name:
            stored[f"{norm}.weight"] = tensor
    if first.startswith("model."):
        stored[f"{first}embed_tokens.weight"] = stored["model.embed_tokens.weight"].clone()
        stored[f"{first}shared_head.head.weight"] = stored["lm_head.weight"].clone()
    save_file(stored, folder / "model.safetensors")
    eps = getattr(target.config, "rms_norm_eps", 1e-5)

    @torch.no_grad()
    def reference(tokens, guesses):
        hidden = target.base_model(torch.tensor([tokens[:-1]])).last_hidden_state
        for count in range(len(guesses) + 1):
            embedded = target.get_input_embeddings()(torch.tensor([tokens[1:] + guesses[:count]]))
            both = rms(embedded, own["embedding"], eps), rms(hidden, own["hidden"], eps)
            joined = torch.cat(both, dim=-1) @ own["join"].T
            last = layers(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            hidden = torch.cat([hidden, last], dim=1)
        return target.lm_head(last)[0, 0]

    return reference


def save_eagle(folder, target_folder, *, speculators=False, taps=(2, 0, 1), **options):
    """As the authors save one, or with an embedding of its own as `speculators` does."""
    target = load(target_folder)
    vocab_size = target.config.vocab_size
    heads, kv_heads, dim, inner, size = 4, 2, 32, 96, 120
    weights = drawn(
        7,
        fc=(HIDDEN, len(taps) * HIDDEN), norm=(HIDDEN,), lm_head=(size, HIDDEN),
        embed_tokens=(vocab_size, HIDDEN), input_norm=(len(taps) * HIDDEN,),
        **{f"fc_norm.{number}": (HIDDEN,) for number in range(len(taps))},
    )  # fmt: skip
    layer = drawn(
        8,
        hidden_norm=(HIDDEN,), input_layernorm=(HIDDEN,), post_attention_layernorm=(HIDDEN,),
        q_proj=(heads * dim, 2 * HIDDEN), k_proj=(kv_heads * dim, 2 * HIDDEN),
        v_proj=(kv_heads * dim, 2 * HIDDEN), o_proj=(HIDDEN, heads * dim),
        gate_proj=(inner, HIDDEN), up_proj=(inner, HIDDEN), down_proj=(HIDDEN, inner),
    )  # fmt: skip
    ids = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(9))[:size].sort()[0]
    has = {"embed_tokens": speculators, "input_norm": options.get("norm_before_fc")}
    has |= {name: options.get("fc_norm") for name in weights if "fc_norm" in name}
    stored = {f"{name}.weight": weight for name, weight in weights.items() if has.get(name, True)}
    for name, weight in layer.items():
        owner = "" if "norm" in name else "self_attn." if name[1] == "_" else "mlp."
        stored[f"{'layers.0' if speculators else 'midlayer'}.{owner}{name}.weight"] = weight
    stored |= {"d2t": ids - torch.arange(size), "t2d": torch.isin(torch.arange(vocab_size), ids)}
    config = {
        "model_type": "llama", "hidden_size": HIDDEN, "intermediate_size": inner,
        "num_hidden_layers": 1, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "head_dim": dim, "vocab_size": vocab_size, "rope_theta": 500.0,
    }  # fmt: skip
    if speculators:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": config}
        config["eagle_aux_hidden_state_layer_ids"] = list(taps)
    else:
        outputs = {"eagle_aux_hidden_state_layer_ids": [tap - 1 for tap in taps]}
        config |= {"architectures": ["LlamaForCausalLM"], "eagle_config": outputs}
    Path(folder).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | options | {"draft_vocab_size": size}))
    save_file(stored, folder / "model.safetensors")
    embedding = weights["embed_tokens"] if speculators else target.get_input_embeddings().weight

    def project(x, name):
        x = (x @ layer[name].T).unflatten(1, (-1, dim)).transpose(0, 1)
        if name == "v_proj":
            return x
        angles = torch.arange(x.shape[1])[:, None] * 500.0 ** -(torch.arange(0, dim, 2) / dim)
        turned = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones(1), angles)
        return torch.cat([turned.real, turned.imag], dim=-1)

    @torch.no_grad()
    def reference(tokens, guesses):
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        tapped = torch.cat([states[tap][0] for tap in taps], dim=1)
        if has["input_norm"]:
            tapped = rms(tapped, weights["input_norm"])
        if has["fc_norm.0"]:
            parts = enumerate(tapped.chunk(len(taps), dim=1))
            tapped = torch.cat([rms(x, weights[f"fc_norm.{number}"]) for number, x in parts], dim=1)
        carried = tapped @ weights["fc"].T
        for count in range(len(guesses) + 1):
            embedded = rms(embedding[tokens[1:] + guesses[:count]], layer["input_layernorm"])
            normed = rms(carried, layer["hidden_norm"])
            qkv = (project(torch.cat([embedded, normed], dim=1), f"{x}_proj") for x in "qkv")
            mixed = functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
            stream = (normed if speculators else carried)[-1]
            stream = stream + layer["o_proj"] @ mixed[:, -1].flatten()
            x = rms(stream, layer["post_attention_layernorm"])
            gated = functional.silu(layer["gate_proj"] @ x) * (layer["up_proj"] @ x)
            stream = stream + layer["down_proj"] @ gated
            last = rms(stream, weights["norm"])
            carried = torch.cat([carried, (last if options.get("norm_output") else stream)[None]])
        return torch.full((vocab_size,), -torch.inf).index_copy(0, ids, weights["lm_head"] @ last)

    return reference


def save_with_head(tmp_path, family):
    """A model, the `speculative_config` of a head for it, and that head's reference."""
    folder = save_tiny(tmp_path / "model", family)
    if family in MTP_LAYERS:
        return folder, {"method": "mtp"}, add_mtp(folder, family)
    reference = save_eagle(tmp_path / "head", folder, speculators=True, taps=(1, 0, 1))
    return folder, {"model": str(tmp_path / "head")}, reference


def model_reference(folder):
    model = load(folder)
    return torch.no_grad()(
        lambda seen, guesses: model(torch.tensor([seen + guesses])).logits[0, -1]
    )


def speculating(length=3, **config):
    """A `speculative_config` whose drafts always have that length."""
    always = [[1, 1024, length]]
    return config | {
        "num_speculative_tokens": length,
        "num_speculative_tokens_per_batch_size": always,
    }

"""Phi-3-small in plain torch, from Microsoft's description. transformers has no class for it.

Importing this registers it with transformers, whose loading and saving it then has.
"""

import math

import torch
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

DEFAULTS = {
    "max_position_embeddings": 8192,
    "num_key_value_heads": 8,
    "ff_intermediate_size": 14336,
    "gegelu_limit": 20.0,
    "rope_embedding_base": 1e6,
    "layer_norm_epsilon": 1e-5,
    "dense_attention_every_n_layers": 2,
    "blocksparse_block_size": 64,
    "blocksparse_num_local_blocks": 16,
    "blocksparse_vert_stride": 8,
    "blocksparse_homo_head_pattern": False,
    "mup_use_scaling": True,
    "mup_attn_multiplier": 1.0,
    "mup_embedding_multiplier": 10.0,
    "mup_width_multiplier": 8.0,
    "dummy_token_indices": [],
    "tie_word_embeddings": True,
}


class Phi3SmallConfig(transformers.PreTrainedConfig):
    model_type = "phi3small"

    def __init__(self, rope_scaling=None, **given):
        super().__init__(**DEFAULTS | given)
        self.rope_parameters = rope_scaling or given.get("rope_parameters")

    def to_dict(self):
        """With the published spelling."""
        values = super().to_dict()
        values["rope_scaling"] = values.pop("rope_parameters", None)
        return values

    def validate_rope(self):
        pass


def angles_of(config, length):
    """Cosines and sines, [length, 1, head size]."""
    size = config.hidden_size // config.num_attention_heads
    slowness = config.rope_embedding_base ** (torch.arange(0, size, 2) / size)
    mscale = 1.0
    if scaling := config.rope_parameters:
        original = scaling["original_max_position_embeddings"]
        regime = "long" if length > original else "short"
        slowness = slowness * torch.tensor(scaling[f"{regime}_factor"])
        stretch = config.max_position_embeddings / original
        usual = math.sqrt(1 + math.log(stretch) / math.log(original)) if regime == "long" else 1.0
        mscale = scaling.get(f"{regime}_mscale", usual)
    angles = torch.outer(torch.arange(length).float(), 1 / slowness).repeat(1, 2)[:, None]
    return angles.cos() * mscale, angles.sin() * mscale


def seen_by_head(config, layer, length):
    """[heads, length, length]"""
    heads = config.num_attention_heads
    seen = torch.ones(heads, length, length, dtype=torch.bool).tril()
    period = config.dense_attention_every_n_layers
    if period and (layer + 1) % period == 0:
        return seen
    size, stride = config.blocksparse_block_size, config.blocksparse_vert_stride
    step = 0 if config.blocksparse_homo_head_pattern else max(1, stride // heads)
    for head in range(heads):
        for block in range(math.ceil(length / size)):
            if (block + head * step + 1) % stride:
                first_too_far = (block + config.blocksparse_num_local_blocks) * size
                seen[head, first_too_far:, block * size : (block + 1) * size] = False
    return seen


class Layer(nn.Module):
    def __init__(self, config, index):
        super().__init__()
        self.config, self.index = config, index
        hidden, inner = config.hidden_size, config.ff_intermediate_size
        self.size = hidden // config.num_attention_heads
        self.input_layernorm = nn.LayerNorm(hidden, config.layer_norm_epsilon)
        self.post_attention_layernorm = nn.LayerNorm(hidden, config.layer_norm_epsilon)
        fused = nn.Linear(hidden, hidden + 2 * config.num_key_value_heads * self.size)
        self.self_attn = nn.ModuleDict(
            {"query_key_value": fused, "dense": nn.Linear(hidden, hidden)}
        )
        products = {"up_proj": nn.Linear(hidden, 2 * inner), "down_proj": nn.Linear(inner, hidden)}
        self.mlp = nn.ModuleDict(products)

    def forward(self, x):
        x = x + self.self_attn.dense(self.attend(self.input_layernorm(x)))
        both = self.mlp.up_proj(self.post_attention_layernorm(x))
        limit = self.config.gegelu_limit
        gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        return x + self.mlp.down_proj(gate * torch.sigmoid(1.702 * gate) * (up + 1))

    def attend(self, x):
        config, length = self.config, len(x)
        cos, sin = (part.to(x) for part in angles_of(config, length))

        def rotated(heads):
            first, second = heads.chunk(2, -1)
            return heads * cos + torch.cat([-second, first], -1) * sin

        fused = self.self_attn.query_key_value(x)
        groups = fused.view(length, config.num_key_value_heads, -1, self.size)
        each = groups.shape[2] - 2
        queries = groups[:, :, :each].flatten(1, 2)
        keys, values = (groups[:, :, at].repeat_interleave(each, 1) for at in (-2, -1))
        scale = (
            config.mup_attn_multiplier / self.size if config.mup_use_scaling else self.size**-0.5
        )
        scores = torch.einsum("qhd,khd->hqk", rotated(queries), rotated(keys)) * scale
        unseen = ~seen_by_head(config, self.index, length).to(x.device)
        weights = scores.masked_fill(unseen, -torch.inf).float().softmax(-1).to(x.dtype)
        return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


class Phi3SmallForCausalLM(transformers.PreTrainedModel):
    config_class = Phi3SmallConfig

    def __init__(self, config):
        super().__init__(config)
        layers = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.model = nn.ModuleDict(
            {
                "embed_tokens": nn.Embedding(config.vocab_size, config.hidden_size),
                "layers": nn.ModuleList(layers),
                "final_layernorm": nn.LayerNorm(config.hidden_size, config.layer_norm_epsilon),
            }
        )
        self.post_init()

    def forward(self, input_ids, use_cache=False):
        (ids,) = input_ids
        x = self.model.embed_tokens(ids) * self.config.mup_embedding_multiplier
        for layer in self.model.layers:
            x = layer(x)
        logits = self.model.final_layernorm(x) @ self.model.embed_tokens.weight.T
        logits = logits.float() / self.config.mup_width_multiplier
        logits[:, self.config.dummy_token_indices] = -torch.inf
        return CausalLMOutput(logits=logits[None])


transformers.AutoConfig.register(Phi3SmallConfig.model_type, Phi3SmallConfig)
transformers.AutoModelForCausalLM.register(Phi3SmallConfig, Phi3SmallForCausalLM)

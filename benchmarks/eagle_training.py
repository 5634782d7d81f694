"""Trains an EAGLE-3 head for a Llama on that model's own answers, and saves it as its authors do.

It is as small a trainer as gives a real acceptance rate. Like theirs, it learns the model's whole
distribution, and practises on its own hidden states for a few guesses (training-time test).
"""

import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama

DEPTH = 3  # Guesses that it practises.
DEPTH_WEIGHT = 0.8
LEARNING_RATE = 3e-3
WARM_UP = 0.05  # Of the time.


class Layer(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.config = config
        self.hidden_norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.input_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.mlp = llama.LlamaMLP(config)
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        inputs = {name: nn.Linear(2 * hidden, size, bias=False) for name, size in sizes.items()}
        self.self_attn = nn.ModuleDict(inputs | {"o_proj": nn.Linear(queries, hidden, bias=False)})

    def forward(
        self, embedded: Tensor, carried: Tensor, turns: tuple[Tensor, Tensor], past: list[Tensor]
    ) -> Tensor:
        """A later guess sees the first pass up to its start, and its own earlier guesses."""
        x = torch.cat([self.input_layernorm(embedded), self.hidden_norm(carried)], dim=-1)
        queries, keys, values = (
            self.self_attn[f"{kind}_proj"](x)
            .unflatten(-1, (-1, self.config.head_dim))
            .transpose(1, 2)
            for kind in "qkv"
        )
        queries, keys = llama.apply_rotary_pos_emb(queries, keys, *turns)
        past.append(torch.stack([keys.to(values), values]))
        own = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        seen = torch.cat([torch.ones_like(own).tril(), *[own] * (len(past) - 1)], dim=1)
        keys, values = torch.cat(past, dim=3)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=seen, enable_gqa=True
        )
        stream = carried + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        return stream + self.mlp(self.post_attention_layernorm(stream))


class Head(nn.Module):
    def __init__(self, model: Any, ids: Tensor) -> None:
        super().__init__()
        config = model.config
        hidden = config.hidden_size
        self.taps = 2, config.num_hidden_layers // 2, config.num_hidden_layers - 3
        self.fc = nn.Linear(len(self.taps) * hidden, hidden, bias=False)
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden, config.rms_norm_eps) for _ in self.taps)
        self.midlayer = Layer(config)
        self.norm = nn.RMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, len(ids), bias=False)
        self.lm_head.weight.data = model.lm_head.weight[ids].detach().float()
        self.register_buffer("d2t", ids - torch.arange(len(ids), device=ids.device))

    def loss(self, model: Any, ids: Tensor, tokens: Tensor) -> Tensor:
        with torch.no_grad():
            states = model.model(tokens, output_hidden_states=True, use_cache=False)
            wanted = (states.last_hidden_state @ model.lm_head.weight[ids].T).softmax(-1)
            embedded = model.model.embed_tokens(tokens).float()
        length = tokens.shape[1] - DEPTH
        tapped = (states.hidden_states[tap][:, :length].float() for tap in self.taps)
        carried = self.fc(
            torch.cat([norm(x) for norm, x in zip(self.fc_norm, tapped, strict=True)], -1)
        )
        past: list[Tensor] = []
        losses = []
        for depth in range(DEPTH):
            positions = depth + torch.arange(length, device=tokens.device)[None]
            ahead = slice(depth + 1, depth + 1 + length)
            turns = model.model.rotary_emb(carried, positions)
            carried = self.midlayer(embedded[:, ahead], carried.float(), turns, past)
            logits = self.lm_head(self.norm(carried)).flatten(0, 1)
            loss = functional.cross_entropy(logits, wanted[:, ahead].flatten(0, 1))
            losses.append(DEPTH_WEIGHT**depth * loss)
        return torch.stack(losses).sum()


def train(
    model_name: str, texts: Tensor, folder: Path, *, seconds: float, vocab_size: int, batch: int
) -> dict[str, float]:
    """`texts` is [texts, tokens]. The head scores the `vocab_size` tokens most frequent in them."""
    torch.manual_seed(0)
    on_gpu = torch.cuda.is_available()
    texts = texts.cuda() if on_gpu else texts
    dtype = torch.bfloat16 if on_gpu else torch.float32
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    model.to(texts.device).requires_grad_(False)
    counts = texts.flatten().bincount(minlength=model.config.vocab_size)
    ids = counts.topk(vocab_size).indices.sort().values
    head = Head(model, ids).to(texts.device)
    optimizer = torch.optim.AdamW(head.parameters(), betas=(0.9, 0.95), fused=True)
    start = time.monotonic()
    steps = 0
    while (done := (time.monotonic() - start) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(done / WARM_UP, 1 - done)
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            loss = head.loss(model, ids, texts[torch.randint(len(texts), (batch,))])
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1

    own: dict[str, Any] = {"num_hidden_layers": 1, "draft_vocab_size": vocab_size, "fc_norm": True}
    own |= {"architectures": ["LlamaForCausalLMEagle3"], "tie_word_embeddings": False}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config.to_diff_dict() | own))
    save_file(head.state_dict(), folder / "model.safetensors")
    return {"steps": steps, "tokens": steps * batch * texts.shape[1], "loss": round(loss.item(), 2)}

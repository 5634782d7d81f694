"""The description of a model that the one decoder runs. The defaults are Llama's."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from engine.errors import StartupError
from engine.protocol.quantization import UNQUANTIZED, Quantization


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary positions. Field names follow `rope_parameters` in `config.json`."""

    dim: int  # The leading part of a head that rotates.
    theta: float
    kind: str = "default"  # Or "linear", "llama3", "yarn", "longrope".
    factor: float = 1.0
    original_max_positions: int = 0
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    scale: float = 1.0  # Multiplies cosines and sines.
    long_scale: float = 1.0  # The same, in LongRoPE's long regime.


class CacheSpec(NamedTuple):
    """What one rank keeps of a layer's past tokens."""

    window: int | None  # Tokens that are read, counting the token itself; None for all.
    kv_heads: int
    head_dim: int

    @property
    def token_elements(self) -> int:
        """A token's keys and values."""
        return 2 * self.kv_heads * self.head_dim


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Grouped-query attention (GQA), over the whole past or a sliding window."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    cap: float | None = None
    window: int | None = None  # Tokens visible, counting the token itself.
    qkv_bias: bool = False
    output_bias: bool = False
    # Names are those of the published checkpoints, inside a layer. One for several means fused.
    qkv_names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norm_names: tuple[str, str] | None = None  # Of queries and of keys, if it has them.
    output_name: str = "self_attn.o_proj"

    def __str__(self) -> str:
        return f"{self.heads} heads with {self.kv_heads} KV heads"

    def splits_over(self, ranks: int) -> bool:
        return self.heads % ranks == 0 and 0 in (self.kv_heads % ranks, ranks % self.kv_heads)

    def local_heads(self, ranks: int) -> tuple[int, int]:
        """One rank's heads and KV heads. With fewer KV heads than ranks, ranks repeat them."""
        return self.heads // ranks, max(1, self.kv_heads // ranks)

    def cache(self, ranks: int, max_length: int) -> CacheSpec:
        """A window that no sequence outgrows is no window."""
        _, kv_heads = self.local_heads(ranks)
        window = self.window if self.window and self.window < max_length else None
        return CacheSpec(window, kv_heads, self.head_dim)


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """Two products around an activation. A gated one (SwiGLU, GeGLU) has two ways up."""

    inner_size: int
    activation: str  # A `kind` of `ops.activate`.
    gated: bool = True
    bias: bool = False
    up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_name: str = "mlp.down_proj"

    def __str__(self) -> str:
        return f"an MLP of width {self.inner_size}"

    def splits_over(self, ranks: int) -> bool:
        return self.inner_size % ranks == 0


@dataclass(frozen=True, kw_only=True)
class MixtureSpec:
    """A mixture of experts (MoE): gated MLPs, of which a router picks `top_k` for each token."""

    experts: int
    top_k: int
    inner_size: int
    activation: str
    routing: str  # A `kind` of `ops.route`.
    jitter: float = 0.0
    name: str = "mlp"  # Holds the router, `gate`, and `experts`.
    expert_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    def __str__(self) -> str:
        return f"experts of width {self.inner_size}"

    def splits_over(self, ranks: int) -> bool:
        return self.inner_size % ranks == 0


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A mixer, which reads other tokens, and an MLP. A norm that has no name does not exist."""

    mixer: AttentionSpec
    mlp: MlpSpec | MixtureSpec
    mixer_norm: str = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"  # None: the MLP runs beside the mixer.
    after_mixer_norm: str | None = None
    after_mlp_norm: str | None = None


@dataclass(frozen=True, kw_only=True)
class Names:
    """What the published checkpoints call the weights outside the layers."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # Learned positions, where the family has them.
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    transposed: bool = False  # A layer's matrices are stored as [in, out].


def unwrapped(name: str) -> str:
    """A name as `Names` has it, without what a model around the decoder puts before it."""
    return re.sub(r"^transformer\.|^language_model\.|(?<=^model\.)language_model\.", "", name)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Everything that decides a model's maths, and where its weights are."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm: str = "rms"  # A `kind` of `ops.norm`; "layer" norms have a bias.
    norm_eps: float
    embedding_scale: float = 1.0
    tied_head: bool
    head_bias: bool = False
    final_cap: float | None = None
    names: Names = Names()
    quantization: Quantization = UNQUANTIZED
    checkpoint_dtype: str | None = None

    @property
    def long_rope_after(self) -> int | None:
        """LongRoPE's L: a longer sequence uses the long factors at every position."""
        rope = self.layers[0].mixer.rope
        return rope.original_max_positions if rope and rope.kind == "longrope" else None

    def check_split(self, ranks: int) -> None:
        """Refuse a number of ranks that can't share the layers evenly."""
        parts = dict.fromkeys(part for layer in self.layers for part in (layer.mixer, layer.mlp))

        def splits_over(count: int) -> bool:
            return all(part.splits_over(count) for part in parts)

        if not splits_over(ranks):
            sizes = " and ".join(dict.fromkeys(map(str, parts)))
            workable = filter(splits_over, range(1, self.hidden_size + 1))
            raise StartupError(
                f"tensor_parallel_size {ranks} can't split {sizes}; "
                f"use one of {', '.join(map(str, workable))}"
            )

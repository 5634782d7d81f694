"""The description of a model that the one decoder runs. The defaults are Llama's."""

from dataclasses import dataclass

from engine.errors import StartupError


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


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """The experts that take the place of the MLP in some layers."""

    experts: int
    top_k: int
    inner_size: int
    routing: str  # A `kind` of `ops.route`.
    jitter: float = 0.0
    dense_layers: frozenset[int] = frozenset()


@dataclass(frozen=True, kw_only=True)
class Names:
    """What the published checkpoints call each weight. One name for several means fused."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # Learned positions, where the family has them.
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    # The rest are inside a layer. A norm that has no name does not exist.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    head_norms: tuple[str, str] | None = None
    output: str = "self_attn.o_proj"
    mlp_norm: str | None = "post_attention_layernorm"  # None: the MLP runs beside attention.
    branch_norms: tuple[str, str] | None = None  # On the outputs of attention and of the MLP.
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mixture: str = "mlp"  # Holds the router, `gate`, and `experts`.
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    transposed: bool = False  # A layer's matrices are stored as [in, out].


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Everything that decides a model's maths, and where its weights are."""

    vocab_size: int
    hidden_size: int
    inner_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    attention_scale: float
    attention_cap: float | None = None
    windows: tuple[int | None, ...]  # Per layer: tokens visible, counting the token itself.
    ropes: tuple[Rope | None, ...]  # Per layer.
    norm: str = "rms"  # A `kind` of `ops.norm`; "layer" norms have a bias.
    norm_eps: float
    activation: str
    gated: bool = True
    biases: frozenset[str] = frozenset()  # Of "qkv", "output", "mlp" and "head".
    mixture: Mixture | None = None
    embedding_scale: float = 1.0
    tied_head: bool
    final_cap: float | None = None
    fp8: bool = False  # The layers' products; never the embedding or the head.
    names: Names = Names()
    checkpoint_dtype: str | None = None

    @property
    def long_rope_after(self) -> int | None:
        """LongRoPE's L: a longer sequence uses the long factors at every position."""
        rope = self.ropes[0]
        return rope.original_max_positions if rope and rope.kind == "longrope" else None

    def mixture_at(self, layer: int) -> Mixture | None:
        """The layer's experts, or None where it has a plain MLP."""
        return self.mixture if self.mixture and layer not in self.mixture.dense_layers else None

    def check_split(self, ranks: int) -> None:
        """Refuse a number of ranks that can't share the layers evenly."""
        inner_sizes = {(self.mixture_at(i) or self).inner_size for i in range(self.layers)}
        workable = [
            count
            for count in range(1, self.heads + 1)
            if all(size % count == 0 for size in (self.heads, *inner_sizes))
            and (self.kv_heads % count == 0 or count % self.kv_heads == 0)
        ]
        if ranks not in workable:
            raise StartupError(
                f"tensor_parallel_size {ranks} can't split {self.heads} heads, {self.kv_heads} KV "
                f"heads and an MLP of width {min(inner_sizes)}; "
                f"use one of {', '.join(map(str, workable))}"
            )

    def local_heads(self, ranks: int) -> tuple[int, int]:
        """One rank's heads and KV heads. With fewer KV heads than ranks, ranks repeat them."""
        return self.heads // ranks, max(1, self.kv_heads // ranks)

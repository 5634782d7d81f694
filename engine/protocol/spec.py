"""The description of a model that the one decoder runs. The defaults are Llama's."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from engine.arithmetic import ceil_div, next_power_of_2
from engine.errors import StartupError
from engine.protocol.quantization import UNQUANTIZED, Quantization

STATE_ROW = 128  # A recurrent state is rows of this many float32, which may lie apart in memory.
MTP = "mtp."  # The weights of a head that guesses further tokens mostly begin so.
LONGEST_REACH = 128  # Of a convolution, in earlier tokens.


@dataclass(frozen=True, kw_only=True)
class Rope:
    """Rotary positions. Field names follow `rope_parameters` in `config.json`."""

    dim: int  # So many of a head's dimensions rotate: the leading ones, unless `spread_over`.
    theta: float
    kind: str = "default"  # Or "linear", "proportional", "llama3", "yarn", "longrope".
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
    spread_over: int | None = None  # "proportional": the fastest pairs of a RoPE of this size.
    query_growth: float = 0.0  # Llama 4's: queries grow with the log of the position.


class CacheSpec(NamedTuple):
    """What one rank keeps of a layer's past tokens."""

    window: int | None  # Tokens that are read, counting the token itself; None for all.
    kv_heads: int
    head_dim: int
    index_elements: int = 0  # An indexer's key.

    @property
    def token_elements(self) -> int:
        return 2 * self.kv_heads * self.head_dim + self.index_elements


@dataclass(frozen=True, kw_only=True)
class IndexerSpec:
    """Picks what each token attends to (Qwen's sparse attention, QSA). Every rank has all of it.

    Consecutive tokens form bundles, each with one key. A token reads the whole bundles that it
    scores highest, and the unfinished one that it is in.
    """

    heads: int
    head_dim: int
    bundle: int  # Tokens in one.
    kept: int  # Bundles.
    name: str = "self_attn.indexer"

    @property
    def dense_length(self) -> int:
        """So many of a sequence's first tokens read all that is before them."""
        return (self.kept + 1) * self.bundle - 1


class BlockPattern(NamedTuple):
    """Block-sparse attention: a head sees the latest blocks, and every `stride`-th before them.

    Block K is one of those for head h if `stride` divides K + h * head_step + 1.
    """

    size: int  # Tokens in a block.
    latest: int  # Counting the token's own.
    stride: int
    head_step: int


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Grouped-query attention (GQA), over the whole past, a window, or some blocks or bundles."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    cap: float | None = None
    window: int | None = None  # Tokens visible, counting the token itself.
    indexer: IndexerSpec | None = None
    pattern: BlockPattern | None = None
    kv_layer: int | None = None  # An earlier layer whose keys and values it reads (shared KV).
    input_size: int | None = None  # If it is not the hidden size.
    qkv_bias: bool = False
    output_bias: bool = False
    gated: bool = False  # Each head's query is followed by a sigmoid gate for its output.
    # Names are those of the published checkpoints, inside a layer. One for several means fused.
    qkv_names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    by_kv_head: bool = False  # They are fused with each KV head's queries, key and value together.
    gate_name: str | None = None  # Of such gates, where they are a matrix of their own.
    sinks_name: str | None = None  # Of a score for each head, which joins its softmax.
    head_norm_names: tuple[str, str] | None = None  # Of queries and of keys, if it has them.
    norms_span_heads: bool = False  # Each of those two is over all heads together.
    bare_head_norms: bool = False  # It has such norms, without weights.
    norms_values: bool = False  # Without a weight.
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
        index_elements = self.indexer.head_dim if self.indexer else 0
        return CacheSpec(window, kv_heads, self.head_dim, index_elements)


@dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """Multi-head latent attention (MLA): all heads' keys and values come from one short vector.

    It runs with one KV head. Its key is the latent and then the rotated part, `head_dim` in all,
    and its value is the latent.
    """

    latent: int
    latent_eps: float
    query_rank: int | None  # Of the two products that make the queries; None for one product.
    key_dim: int  # Of a head, without the rotated part.
    value_dim: int
    adjacent_pairs: bool  # RoPE pairs neighbours, where others pair the halves.

    def __str__(self) -> str:
        return f"{self.heads} heads"

    def cache(self, ranks: int, max_length: int) -> CacheSpec:
        """Half of the latent and of the rotated part lies where keys do, and half with values."""
        return CacheSpec(window=None, kv_heads=1, head_dim=self.head_dim // 2)


def tail_rows(channels: int, reach: int) -> int:
    """Of a state, for a convolution's last inputs. Each token's begin a row."""
    return reach * ceil_div(channels, STATE_ROW)


def matrix_rows(heads: int, value_dim: int, key_dim: int) -> int:
    """Of a state, for [heads, value_dim, key_dim]. Keys are padded so that none spans two rows."""
    return ceil_div(heads * value_dim * next_power_of_2(key_dim), STATE_ROW)


@dataclass(frozen=True, kw_only=True)
class RecurrenceSpec:
    """Linear attention: a short convolution, then a matrix for each head that sums up the past."""

    heads: int
    key_heads: int  # Queries and keys, which groups of heads share.
    key_dim: int
    value_dim: int
    taps: int  # Tokens that the convolution reads, counting the token itself.
    name: str

    def __str__(self) -> str:
        return f"a recurrence with {self.key_heads} key heads"

    def splits_over(self, ranks: int) -> bool:
        return self.key_heads % ranks == 0

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.heads * self.value_dim

    def state_rows(self, ranks: int) -> int:
        channels = (2 * self.key_width + self.value_width) // ranks
        matrices = matrix_rows(self.heads // ranks, self.value_dim, self.key_dim)
        return tail_rows(channels, reach=self.taps - 1) + matrices


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec(RecurrenceSpec):
    """Gated DeltaNet (GDN): a token replaces what the matrix holds under its key."""

    gate_activation: str = "silu"
    by_key_head: bool = False  # Its inputs come fused, with each key head's rows together.


@dataclass(frozen=True, kw_only=True)
class MambaSpec(RecurrenceSpec):
    """Mamba-2 (SSD): a token adds to the matrix. Its B, C and x are key, query and value."""

    bias: bool = False
    conv_bias: bool = True
    step_limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """Two products around an activation. A gated one (SwiGLU, GeGLU) has two ways up."""

    inner_size: int
    activation: str  # A `kind` of `ops.activate`.
    limit: float | None = None  # Of the "clamped" activation.
    gated: bool = True
    interleaved: bool = False  # The fused rows of gate and up take turns.
    bias: bool = False
    up_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_name: str = "mlp.down_proj"

    def __str__(self) -> str:
        return f"an MLP of width {self.inner_size}"

    def splits_over(self, ranks: int) -> bool:
        return self.inner_size % ranks == 0


@dataclass(frozen=True, kw_only=True)
class MixtureSpec:
    """A mixture of experts (MoE): MLPs, of which a router picks `top_k` for each token."""

    experts: int
    top_k: int
    inner_size: int
    activation: str
    limit: float | None = None
    bias: bool = False  # Of the router and of each expert's products.
    routing: str  # This and the next four are as in `Routing`.
    jitter: float = 0.0
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0  # Multiplies the router's weights.
    float32_scores: bool = False
    shared: MlpSpec | None = None  # An expert that every token has.
    shared_gate_name: str | None = None  # Of a sigmoid that weighs it.
    latent_size: int | None = None  # The routed experts' width, if not the hidden size.
    placed_whole: bool = False  # A rank has whole experts (expert parallelism).
    name: str = "mlp"  # Holds the router, `gate`, and `experts`.
    inputs_first: bool = False  # Plain stacks are [experts, in, out], and gate and up take turns.
    expert_names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")  # Two if not gated.

    @property
    def prefix(self) -> str:
        """Of its weights' names, inside a layer."""
        return f"{self.name}." if self.name else ""

    @property
    def gated(self) -> bool:
        return len(self.expert_names) == 3

    def __str__(self) -> str:
        own = (
            f"{self.experts} experts"
            if self.placed_whole
            else f"experts of width {self.inner_size}"
        )
        return f"{own} beside {self.shared}" if self.shared else own

    def splits_over(self, ranks: int) -> bool:
        own = self.experts >= ranks if self.placed_whole else self.inner_size % ranks == 0
        return own and (not self.shared or self.shared.splits_over(ranks))


@dataclass(frozen=True, kw_only=True)
class LayerInputsSpec:
    """Each layer gets an embedding of its own of the token (per-layer embeddings, PLE)."""

    size: int
    activation: str


@dataclass(frozen=True, kw_only=True)
class StreamsSpec:
    """Several residual streams (hyper-connections), which a branch reads and joins by gates."""

    count: int
    gate_rank: int  # Of the two products that make the gates for reading.


@dataclass(frozen=True, kw_only=True)
class NgramSpec:
    """Embeddings of a token's last few tokens, added to the streams (Qwen4's PLE).

    Each length from 2 up has as many heads, and a head hashes into its own rows of one table.
    """

    multipliers: tuple[int, ...]  # Of the token itself, and then of each before it.
    head_rows: tuple[int, ...]
    head_dim: int
    boundary: int  # The token that no n-gram reaches across.
    table_rows: int  # With padding.
    file_rows: int  # Checkpoints cut the table into tensors of so many.
    channels: int  # All the streams' together.
    taps: int  # Of its convolution, which lie as far apart as the longest n-gram is long.
    name: str = "ple"

    def __str__(self) -> str:
        return f"{len(self.head_rows)} n-gram heads"

    def splits_over(self, ranks: int) -> bool:
        return len(self.head_rows) % ranks == 0

    @property
    def longest(self) -> int:
        return len(self.multipliers)

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.longest

    @property
    def table_name(self) -> str:
        return f"{self.name}.ple_embedding.ngram_embedding"


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A mixer, which reads other tokens, an MLP, or both. A norm without a name does not exist."""

    mixer: AttentionSpec | RecurrenceSpec | None
    mlp: MlpSpec | MixtureSpec | None
    side_experts: MixtureSpec | None = None  # Beside the MLP, with norms of their own.
    is_parallel: bool = False  # The MLP reads what the mixer does, and runs beside it.
    mixer_norm: str | None = "input_layernorm"
    mlp_norm: str | None = "post_attention_layernorm"
    after_mixer_norm: str | None = None
    after_mlp_norm: str | None = None
    ngrams: NgramSpec | None = None  # Before a recurrent mixer, in a model with streams.
    scalar_name: str | None = None  # Of a number that multiplies the layer's result.

    @property
    def mixture(self) -> MixtureSpec | None:
        return self.mlp if isinstance(self.mlp, MixtureSpec) else self.side_experts

    def with_mixture(self, **changes: Any) -> "LayerSpec":
        if isinstance(self.mlp, MixtureSpec):
            return replace(self, mlp=replace(self.mlp, **changes))
        return replace(
            self, side_experts=self.side_experts and replace(self.side_experts, **changes)
        )

    def cache(self, ranks: int, max_length: int) -> CacheSpec | None:
        """What it keeps of each token."""
        mixer = self.mixer
        if isinstance(mixer, AttentionSpec) and mixer.kv_layer is None:
            return mixer.cache(ranks, max_length)
        return None

    def state_rows(self, ranks: int) -> int:
        """What it keeps of each sequence: the mixer's rows, and then the n-grams'."""
        rows = self.mixer.state_rows(ranks) if isinstance(self.mixer, RecurrenceSpec) else 0
        return rows + (tail_rows(self.ngrams.channels, self.ngrams.reach) if self.ngrams else 0)


@dataclass(frozen=True, kw_only=True)
class Names:
    """What the published checkpoints call the weights outside the layers."""

    embedding: str = "model.embed_tokens"
    positions: str | None = None  # Learned positions, where the family has them.
    final_norm: str = "model.norm"
    head: str = "lm_head"
    layers: str = "model.layers"
    transposed: bool = False  # A layer's matrices are stored as [in, out].
    unread: tuple[str, ...] = (MTP,)  # How the names begin of tensors that the model doesn't use.


def unwrapped(name: str) -> str:
    """A name as `Names` has it, without what a model around the decoder puts before it."""
    name = re.sub(r"^backbone(?=\.)", "model", name)
    name = re.sub(r"^transformer\.|^language_model\.|(?<=^model\.)language_model\.", "", name)
    name = re.sub(r"^model\.(?=mtp\.)", "", name)
    name = re.sub(r"(?<=\d)\.moe(?=\.experts)", "", name)  # Some quantized copies of Gemma-4.
    return re.sub(r"^(?=(embed_tokens|layers|norm)\.)", "model.", name)  # Saved without a head.


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Everything that decides a model's maths, and where its weights are."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    layers: tuple[LayerSpec, ...]
    norm: str = "rms"  # A `kind` of `ops.norm`; "layer" norms have a bias.
    norm_eps: float
    after_norm_eps: float | None = None  # Of the norms after a branch, if it is another.
    final_norm: str | None = None  # Its kind, if it is another.
    streams: StreamsSpec | None = None  # None for a plain residual stream.
    embedding_scale: float = 1.0
    norms_embedding: bool = False  # Without a weight.
    layer_inputs: LayerInputsSpec | None = None
    tied_head: bool
    has_head: bool = True  # Without one it can't generate.
    classifier_name: str | None = None  # Of a reranker's one row of weights.
    head_bias: bool = False
    logit_scale: float = 1.0
    final_cap: float | None = None
    masked_ids: tuple[int, ...] = ()  # Their logits are minus infinity.
    names: Names = Names()
    quantization: Quantization = UNQUANTIZED
    checkpoint_dtype: str | None = None

    @property
    def attentions(self) -> list[AttentionSpec]:
        """Every model has some."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def mixtures(self) -> list[MixtureSpec]:
        return [layer.mixture for layer in self.layers if layer.mixture]

    @property
    def lookback(self) -> int:
        """How many ids before a token's own some layer reads."""
        return max((layer.ngrams.longest - 1 for layer in self.layers if layer.ngrams), default=0)

    @property
    def long_rope_after(self) -> int | None:
        """LongRoPE's L: a longer sequence uses the long factors at every position."""
        ropes = (mixer.rope for mixer in self.attentions if mixer.rope)
        return next((r.original_max_positions for r in ropes if r.kind == "longrope"), None)

    def placing_experts(self, *, whole: bool) -> "ModelSpec":
        if whole and not self.mixtures:
            raise StartupError("enable_expert_parallel is set, and this model has no experts")
        layers = tuple(layer.with_mixture(placed_whole=whole) for layer in self.layers)
        return replace(self, layers=layers)

    def check_split(self, ranks: int) -> None:
        """Refuse a number of ranks that can't share the layers evenly."""
        each = (
            part
            for layer in self.layers
            for part in (layer.mixer, layer.mlp, layer.side_experts, layer.ngrams)
        )
        parts = dict.fromkeys(filter(None, each))

        def splits_over(count: int) -> bool:
            return all(part.splits_over(count) for part in parts)

        if not splits_over(ranks):
            sizes = " and ".join(dict.fromkeys(map(str, parts)))
            workable = filter(splits_over, range(1, self.hidden_size + 1))
            raise StartupError(
                f"tensor_parallel_size {ranks} can't split {sizes}; "
                f"use one of {', '.join(map(str, workable))}"
            )

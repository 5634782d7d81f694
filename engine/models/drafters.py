"""What guesses a model's next tokens: its own MTP head, an EAGLE-3 head, or a smaller model.

A head takes a token together with what was *carried* from the position before: at first the
model's hidden states there, and for each further guess its own.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.kernels.attention import LayerCache
from engine.kernels.packed import Activations, Rounding, wide
from engine.models.decoder import Decoder, Layer, Past
from engine.models.embedding import Embedding
from engine.models.modules import Norm
from engine.models.residual import Residual
from engine.models.shard import Shard
from engine.protocol.speculation import DraftSpec, EagleSpec, MtpSpec


class Drafter(ABC):
    shard: Shard
    carried_size: int

    @abstractmethod
    def condense(self, features: Tensor) -> Tensor:
        """From what it reads of the model, [tokens, features], to [tokens, carried_size]."""

    @abstractmethod
    def forward(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Past], carried: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The hidden states for `logits`, and what to carry on. It may overwrite `carried`."""

    @abstractmethod
    def store(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Past], carried: Tensor
    ) -> None:
        """Write the keys and values that `forward` would, with no more work than that takes."""

    @abstractmethod
    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """As the model's `logits`, in its vocabulary."""


def make_drafter(draft: DraftSpec, target: Decoder, max_length: int) -> Drafter:
    """Its weights are filled by `load_drafter`."""
    like = target.shard
    place = like.ops, like.group, like.device, like.dtype, max_length
    match draft.head:
        case MtpSpec() as head:
            return MtpHead(Shard(draft.spec, *place), head, target)
        case EagleSpec() as head:
            return EagleHead(Shard(draft.spec, *place), head, target)
    return DraftModel(Decoder(draft.spec, *place), target)


class Columns:
    """Moves a drafter's logits to where this rank's slice of the model's has the same tokens."""

    def __init__(self, target: Shard) -> None:
        self._first = target.vocab_start
        self._sources = torch.zeros(target.vocab_rows, dtype=torch.int64, device=target.device)
        self._absent = torch.zeros(target.vocab_rows, device=target.device)

    def fill(self, ids: Tensor) -> None:
        """`ids` has the model's token for each of the drafter's."""
        places = ids.to(self._sources) - self._first
        (own,) = ((places >= 0) & (places < len(self._sources))).nonzero(as_tuple=True)
        self._sources[places[own]] = own
        self._absent.fill_(-torch.inf)[places[own]] = 0

    def move(self, logits: Tensor, out: Tensor) -> None:
        torch.add(logits.index_select(1, self._sources), self._absent, out=out)


class DraftModel(Drafter):
    carried_size = 0

    def __init__(self, decoder: Decoder, target: Decoder) -> None:
        self.shard = decoder.shard
        self.decoder = decoder
        self.columns = None
        if decoder.spec.vocab_size != target.spec.vocab_size:  # Their padding differs.
            self.columns = Columns(target.shard)

    def condense(self, features: Tensor) -> Tensor:
        return features[:, :0]

    def forward(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Past], carried: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.decoder.forward(_known(tokens, self.shard), positions, caches), carried

    def store(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Past], carried: Tensor
    ) -> None:
        self.forward(tokens, positions, caches, carried)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        if self.columns is None:
            return self.decoder.logits(hidden, out)
        own = out.new_empty(len(out), self.shard.vocab_rows)
        self.decoder.logits(hidden, own)
        self.columns.move(self.shard.group.all_gather(own).transpose(0, 1).flatten(1), out)


class Head(Drafter):
    """Mostly it has one attention layer, whose keys and values need only that layer's input."""

    def __init__(self, shard: Shard, first_layer: int = 0) -> None:
        spec = shard.spec
        self.shard = shard
        self.carried_size = spec.hidden_size
        self.layers = [
            Layer(shard, f"{spec.names.layers}.{number}.", layer)
            for number, layer in enumerate(spec.layers, first_layer)
        ]
        self.final_norm = shard.norm(spec.names.final_norm)

    @abstractmethod
    def begin(self, tokens: Tensor, carried: Tensor) -> Residual:
        """The stream that enters its first layer."""

    def run(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Past], carried: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The stream after its last layer, with the final norm and without."""
        residual = self.begin(tokens, carried)
        for layer, cache in zip(self.layers, caches, strict=True):
            layer.forward(residual, positions, cache, wanted=None, history=None, own_input=None)
        return wide(residual.normed(self.final_norm)), residual.sum

    def store(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Past], carried: Tensor
    ) -> None:
        first, *others = self.layers
        if any(layer.mixer for layer in others):
            self.run(tokens, positions, caches, carried.clone())
            return
        assert first.mixer is not None
        assert isinstance(caches[0], LayerCache)
        x = self.begin(tokens, carried).normed(first.mixer_norm, first.mixer_rounding)
        first.mixer.store(x, positions, caches[0])


class MtpHead(Head):
    def __init__(self, shard: Shard, spec: MtpSpec, target: Decoder) -> None:
        super().__init__(shard, spec.first_layer)
        hidden = shard.spec.hidden_size
        self.target = target
        self.embedding_norm = shard.norm(spec.embedding_norm)
        self.hidden_norm = shard.norm(spec.hidden_norm)
        self.join = shard.stacked({spec.join: hidden}, 2 * hidden)

    def condense(self, features: Tensor) -> Tensor:
        return features

    def begin(self, tokens: Tensor, carried: Tensor) -> Residual:
        embedded = wide(self.embedding_norm(self.target.embed(tokens)))
        joined = self.join(torch.cat([embedded, wide(self.hidden_norm(carried))], dim=1))
        return Residual(joined[:, : self.carried_size].contiguous())

    def forward(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Past], carried: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden, _ = self.run(tokens, positions, caches, carried)
        return hidden, hidden

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.target.logits(hidden, out)


class EagleHead(Head):
    def __init__(self, shard: Shard, spec: EagleSpec, target: Decoder) -> None:
        super().__init__(shard)
        names = shard.spec.names
        hidden = shard.spec.hidden_size
        tapped = target.spec.hidden_size
        self.spec = spec
        self.embed = target.embed
        if spec.has_embedding:
            self.embed = Embedding(shard, names.embedding, hidden, scale=1)
        self.tap_norms: list[Norm] = []
        self.taps_norm = None
        if spec.norms_each_tap:
            numbers = range(len(spec.taps))
            self.tap_norms = [self._norm(f"fc_norm.{number}", tapped) for number in numbers]
        if spec.norms_taps_together:
            self.taps_norm = self._norm("input_norm", len(spec.taps) * tapped)
        self.join = shard.stacked({"fc": hidden}, len(spec.taps) * tapped)
        self.hidden_norm = shard.norm(f"{names.layers}.0.hidden_norm")
        self.head = shard.whole(f"{names.head}.weight", spec.vocab_size, hidden)
        self.columns = Columns(target.shard)

    def condense(self, features: Tensor) -> Tensor:
        if self.taps_norm:
            features = wide(self.taps_norm(features))
        if self.tap_norms:
            taps = zip(self.tap_norms, features.chunk(len(self.tap_norms), dim=1), strict=True)
            features = torch.cat([wide(norm(tap.contiguous())) for norm, tap in taps], dim=1)
        return self.join(features)[:, : self.carried_size].contiguous()

    def begin(self, tokens: Tensor, carried: Tensor) -> Residual:
        normed = wide(self.hidden_norm(carried))
        embedded = self.embed(_known(tokens, self.shard) if self.spec.has_embedding else tokens)
        return JoinedResidual(
            normed if self.spec.norms_before_residual else carried, embedded, normed
        )

    def forward(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[Past], carried: Tensor
    ) -> tuple[Tensor, Tensor]:
        hidden, stream = self.run(tokens, positions, caches, carried)
        return hidden, hidden if self.spec.carries_normed else stream

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        own = out.new_empty(len(out), len(self.head))
        self.shard.ops.head(hidden, self.head, own)
        self.columns.move(own, out)

    def _norm(self, name: str, size: int) -> Norm:
        shard = self.shard
        weight = shard.whole(f"{name}.weight", size)
        return Norm(shard.ops, weight, bias=None, eps=shard.spec.norm_eps, kind="rms")


class JoinedResidual(Residual):
    """EAGLE's first norm reads the embedding, and its attention gets the normed stream beside."""

    def __init__(self, stream: Tensor, embedded: Tensor, normed: Tensor) -> None:
        super().__init__(stream)
        self._first: tuple[Tensor, Tensor] | None = embedded, normed

    def normed(self, norm: Norm | None, rounding: Rounding | None = None) -> Activations:
        if self._first is None or norm is None:
            return super().normed(norm, rounding)
        (embedded, normed), self._first = self._first, None
        return torch.cat([wide(norm(embedded)), normed], dim=1)


def _known(tokens: Tensor, shard: Shard) -> Tensor:
    """A prompt may hold ids of padding that only the model has."""
    return tokens.clamp(max=shard.spec.vocab_size - 1)

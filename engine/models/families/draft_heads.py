"""Describes the heads that draft for a model: its own for MTP, or one for EAGLE-3."""

from collections.abc import Callable
from dataclasses import replace

from engine.errors import StartupError
from engine.models.families.common import with_mixers
from engine.models.families.config_json import ConfigJson
from engine.models.families.llamas import llama
from engine.models.families.nemotrons import LAYERS
from engine.models.families.qwens import qwen3
from engine.protocol.spec import MTP, AttentionSpec, LayerSpec, ModelSpec, Names
from engine.protocol.speculation import EagleSpec, MtpSpec

Mtp = tuple[ModelSpec, MtpSpec]


def is_eagle3(config: ConfigJson) -> bool:
    """The authors' own heads are plain Llamas by name, and only their vocabulary tells."""
    names = [*config.names("architectures"), str(config.get("speculators_model_type"))]
    return "draft_vocab_size" in config or any("eagle3" in name.lower() for name in names)


def eagle3(config: ConfigJson, target: ModelSpec) -> tuple[ModelSpec, EagleSpec]:
    """The `speculators` library nests the layer's config, and norms before the residual."""
    config.require(speculators_model_type="eagle3")
    inner = config.get("transformer_layer_config")
    layer = ConfigJson(inner or config)
    nested = ConfigJson(config.get("eagle_config") or {})
    nested.require(use_aux_hidden_state=True)
    config.require(target_hidden_size=config.get("target_hidden_size") and target.hidden_size)
    spec = layer.choice("model_type", {"llama": llama, "qwen3": qwen3})(layer)
    is_first = [index == 0 for index in range(len(spec.layers))]
    head = EagleSpec(
        taps=_taps(config, nested, len(target.layers)),
        vocab_size=config.size("draft_vocab_size", spec.vocab_size),
        norms_taps_together=bool(nested.get("norm_before_fc", config.get("norm_before_fc"))),
        norms_each_tap=bool(config.get("fc_norm")),
        norms_before_residual=bool(config.get("norm_before_residual", inner is not None)),
        carries_normed=bool(config.get("norm_output")),
    )
    spec = with_mixers(spec, is_first, input_size=2 * spec.hidden_size)
    return replace(spec, tied_head=False), head


def _taps(config: ConfigJson, nested: ConfigJson, layers: int) -> tuple[int, ...]:
    """Inside `eagle_config` the numbers are of the layers whose outputs are read."""
    key = "eagle_aux_hidden_state_layer_ids"
    taps = config.get(key) or [tap + 1 for tap in nested.get(key) or ()]
    taps = taps or [2, layers // 2, layers - 3]
    if not all(type(tap) is int and 0 <= tap <= layers for tap in taps):
        raise StartupError(f"it reads layers {taps!s:.100}, and the model has {layers}")
    return tuple(taps)


def mtp(config: ConfigJson, target: ModelSpec) -> Mtp:
    """Of several modules, the first is used for every guess."""
    text = ConfigJson(config.get("text_config") or config)
    kind = str(config.get("model_type")).removesuffix("_text")
    if kind not in MTP_FAMILIES:
        raise StartupError(f"Quire reads the MTP heads of {', '.join(MTP_FAMILIES)}, not {kind!r}")
    return MTP_FAMILIES[kind](text, replace(target, tied_head=False))


def _qwen(config: ConfigJson, target: ModelSpec) -> Mtp:
    config.refuse("mtp_use_dedicated_embeddings")
    *_, layer = (each for each in target.layers if isinstance(each.mixer, AttentionSpec))
    head = MtpSpec(
        prefix=MTP,
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        join="mtp.fc",
    )
    later = range(1, config.get("mtp_num_hidden_layers") or 1)
    return _in_mtp(target, [layer], "mtp.norm", unread=later), head


def _nemotron(config: ConfigJson, target: ModelSpec) -> Mtp:
    key = "mtp_layers_block_type"
    key = key if config.get(key) else "mtp_hybrid_override_pattern"
    config = config.with_defaults(mlp_hidden_act="relu2", mamba_hidden_act="silu")
    kinds = config.get(key) or "*E"
    layers = [ConfigJson({key: kind}).choice(key, LAYERS)(config) for kind in kinds]
    count = len(layers)
    later = range(count, count * (config.get("num_nextn_predict_layers") or 1))
    spec = _in_mtp(target, layers, f"mtp.layers.{count - 1}.final_layernorm", unread=later)
    return spec, _as_deepseek(MTP, "mtp.layers.0.", first_layer=0)


def _deepseek(config: ConfigJson, target: ModelSpec) -> Mtp:
    """It has copies of the model's embedding and head, which need no room of their own."""
    number = len(target.layers)
    prefix = f"model.layers.{number}."
    copies = f"{prefix}embed_tokens.", f"{prefix}shared_head.head."
    names = Names(final_norm=f"{prefix}shared_head.norm", unread=copies)
    spec = replace(target, layers=target.layers[-1:], names=names)
    return spec, _as_deepseek(prefix, prefix, first_layer=number)


def _as_deepseek(prefix: str, layer: str, *, first_layer: int) -> MtpSpec:
    return MtpSpec(
        prefix=prefix,
        embedding_norm=f"{layer}enorm",
        hidden_norm=f"{layer}hnorm",
        join=f"{layer}eh_proj",
        first_layer=first_layer,
    )


def _in_mtp(target: ModelSpec, layers: list[LayerSpec], norm: str, *, unread: range) -> ModelSpec:
    later = tuple(f"mtp.layers.{number}." for number in unread)
    names = Names(layers="mtp.layers", final_norm=norm, unread=later)
    return replace(target, layers=tuple(layers), names=names)


MTP_FAMILIES: dict[str, Callable[[ConfigJson, ModelSpec], Mtp]] = {
    **dict.fromkeys(["qwen3_next", "qwen3_5", "qwen3_5_moe"], _qwen),
    "nemotron_h": _nemotron,
    **dict.fromkeys(["deepseek_v3", "kimi_k2", "kimi_k25", "glm4_moe", "glm4_moe_lite"], _deepseek),
}

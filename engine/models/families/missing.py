"""The families that the decoder can't run, each with the mechanism that it would need."""

import re

from engine.models.families.config_json import ConfigJson

SPARSE_INDEXER = "DeepSeek's sparse indexer (DSA), which picks the latents that a token reads"
KIMI_DELTA = "Kimi Delta Attention (KDA), a delta rule with a decay for each channel"
MAMBA_1 = "Mamba-1's selective scan"
SHORT_CONVOLUTIONS = "layers that mix tokens with a gated short convolution"
SPECULATION = (
    "a way to serve a draft head alone; serve the model that it was trained for, and name an "
    "EAGLE-3 head in speculative_config"
)
ALIBI = "ALiBi's biases on attention scores"

# By `model_type`. A family's `_text` type has the same entry.
MECHANISMS = {
    "deepseek_v32": SPARSE_INDEXER,
    "glm_moe_dsa": SPARSE_INDEXER,
    "hy_v4": SPARSE_INDEXER,
    "mistral_large4": SPARSE_INDEXER,
    "glm5_next": f"{SPARSE_INDEXER}, and {KIMI_DELTA}",
    "deepseek_v4": "attention over compressed keys (CSA and HCA), with DeepSeek's sparse indexer",
    "minimax_m3_vl": "an indexer that picks blocks of keys for each head",
    "kimi_linear": KIMI_DELTA,
    "bailing_hybrid": KIMI_DELTA,
    "minimax": "lightning attention, a linear attention with a fixed decay for each head",
    "olmo_hybrid": "a Gated DeltaNet whose updates reach 2 (negative eigenvalues)",
    "mamba": MAMBA_1,
    "falcon_mamba": MAMBA_1,
    "jamba": MAMBA_1,
    "mamba2": "a cache with no attention layer",
    "falcon_h1": "Mamba-2 and attention side by side in one layer",
    "granitemoehybrid": "Granite's multiplier on each residual branch",
    "zamba2": "attention blocks whose weights several layers share",
    "recurrent_gemma": "Griffin's gated linear recurrence (RG-LRU)",
    "lfm2": SHORT_CONVOLUTIONS,
    "lfm2_moe": SHORT_CONVOLUTIONS,
    "lfm3": SHORT_CONVOLUTIONS,
    "llama4": "attention within fixed chunks, and a router that weighs its experts' inputs",
    "mistral4": "latent attention whose queries are scaled by their position",
    "gemma3n": "AltUp's predicted residual streams, and LAuReL's low-rank branches",
    "muse_spark": "learned gates that blend each branch with the residual",
    "longcat_flash": "experts on a shortcut past a second attention, some of which compute nothing",
    "mimo_v2_flash": "grouped-query attention whose values are narrower than its keys",
    "inkling": "learned biases by distance on attention scores, and short convolutions",
    "zaya": "convolutions over queries and keys (CCA)",
    "apertus": "the xIELU activation",
    "bloom": ALIBI,
    "mpt": ALIBI,
    "diffusion_gemma": "decoding by diffusion",
    "gemma4_assistant": SPECULATION,
    "gemma4_unified_assistant": SPECULATION,
    "muse_glimmer_assistant": SPECULATION,
}
# Such a head has the `model_type` of the model that it drafts for.
DRAFT_HEAD = re.compile("eagle|dflash|medusa|draft", re.IGNORECASE)


def missing_mechanism(config: ConfigJson) -> str | None:
    """What this model needs and the decoder lacks, if that is known."""
    for each in (config, ConfigJson(config.get("text_config") or {})):
        if mechanism := MECHANISMS.get(str(each.get("model_type")).removesuffix("_text")):
            return mechanism
    if config.get("is_encoder_decoder"):
        return "an encoder, and cross-attention to it"
    if any(DRAFT_HEAD.search(name) for name in config.names("architectures")):
        return SPECULATION
    return None

"""Reads what each writer of quantized checkpoints says of them, and refuses what we can't run."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.errors import StartupError
from engine.models.families.config_json import ConfigJson
from engine.protocol.quantization import (
    FP8_BY_ROW,
    PLAIN,
    UNQUANTIZED,
    WRAPPERS,
    NameRule,
    PatternRule,
    Quantization,
    Rule,
    Scheme,
)
from engine.protocol.spec import unwrapped

MODELOPT_FILE = "hf_quant_config.json"
# Each writer has its own name for the list.
UNQUANTIZED_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
LEAST_GROUP = 16
MXFP4 = Scheme("mxfp4", block=(1, 32))
NVFP4 = Scheme("nvfp4", block=(1, 16))
MODELOPT_SCHEMES = {
    "FP8": FP8_BY_ROW,
    "FP8_PER_CHANNEL_PER_TOKEN": FP8_BY_ROW,
    "FP8_PB_WO": Scheme("fp8", block=(128, 128)),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}
TABLE_IS_FP8 = {"float8_e4m3fn": True, "bfloat16": False, "float16": False, "float32": False}

Rules = list[Rule]


def read_quantization(config: ConfigJson, folder: Path) -> Quantization:
    """An n-gram table in FP8 may be declared apart, beside any writer's format or none."""
    stored = _read_declared(config, folder)
    text = ConfigJson(config.get("text_config") or config)
    if text.get("ple_embedding_dtype") and text.choice("ple_embedding_dtype", TABLE_IS_FP8):
        rules = *_rules(["ngram_embedding"], Scheme("fp8")), *stored.rules
        return Quantization(stored.default, rules, stored.origin or "config.json")
    return stored


def _read_declared(config: ConfigJson, folder: Path) -> Quantization:
    declared = (
        config.get("quantization_config")
        or config.get("compression_config")
        or (config.get("text_config") or {}).get("quantization_config")
    )
    given = ConfigJson(declared or {})
    by_modelopt = given.get("quant_method", "modelopt") == "modelopt"
    if not by_modelopt or not (folder / MODELOPT_FILE).is_file():
        return _read(given, "config.json")
    given.update(_read_modelopt_file(folder / MODELOPT_FILE))
    try:
        return _read(given, MODELOPT_FILE)
    except StartupError as error:
        raise StartupError(str(error).replace("config.json", MODELOPT_FILE, 1)) from None


def _read(given: ConfigJson, origin: str) -> Quantization:
    if not given:
        return UNQUANTIZED
    if "quant_algo" in given:
        given.setdefault("quant_method", "modelopt")
    default, rules = given.choice("quant_method", WRITERS)(given)
    unquantized = [module for key in UNQUANTIZED_KEYS for module in given.names(key)]
    if given["quant_method"] == "awq":  # AutoAWQ skips any module whose name holds an entry.
        unquantized = [entry if _is_regex(entry) else f"*{entry}*" for entry in unquantized]
    return Quantization(default, (*_rules(unquantized, PLAIN), *rules), origin)


def _read_modelopt_file(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        return dict(content.get("quantization", content))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise StartupError(f"{path} is not a readable quantization config: {error}") from error


def _fp8(given: ConfigJson) -> tuple[Scheme, Rules]:
    """As Qwen, DeepSeek and transformers write it."""
    given.with_defaults(fmt="e4m3").choice("fmt", dict.fromkeys(["e4m3", "float8_e4m3fn"]))
    scheme = FP8_BY_ROW
    if given.get("weight_block_size"):
        scheme = replace(scheme, block=_block(given, "weight_block_size"))
    return scheme, _rules(given.names("modules_to_convert"), scheme)  # These are embeddings.


def _compressed_tensors(given: ConfigJson) -> tuple[Scheme, Rules]:
    """Across its groups, a module's own name beats a regex, which beats its class."""
    if (given.get("sparsity_config") or {}).get("format") != "dense":  # That one is only a note.
        given.refuse("sparsity_config")
    given.refuse("transform_config")
    _check_kv_cache_scheme(given)
    default = PLAIN
    by_name: Rules = []
    by_regex: Rules = []
    for group in map(ConfigJson, (given.get("config_groups") or {}).values()):
        if not group.get("weights"):  # It describes attention's inputs, which the cache decides.
            continue
        group["format"] = group.get("format") or given.get("format")
        scheme = _compressed_scheme(group)
        targets = group.names("targets") or ["Linear"]
        if "Linear" in targets or "Conv1D" in targets:
            default = scheme
        by_name += _rules([target for target in targets if not _is_regex(target)], scheme)
        by_regex += _rules(filter(_is_regex, targets), scheme)
    return default, by_name + by_regex


def _compressed_scheme(group: ConfigJson) -> Scheme:
    group.refuse("output_activations")
    formats = {
        "float-quantized": ("float", 8),
        "naive-quantized": ("float", 8),
        "pack-quantized": ("int", 4),
        "nvfp4-pack-quantized": ("float", 4),
        "mxfp4-pack-quantized": ("float", 4),
    }
    kind, bits = group.choice("format", formats)
    weights = ConfigJson(group["weights"])
    inputs = group.get("input_activations")
    if (weights.get("type"), weights.get("num_bits")) != (kind, bits):
        raise StartupError(
            f"config.json: {group['format']} weights must be {bits}-bit {kind}s; got "
            f"{weights.get('num_bits')}-bit {weights.get('type')}s"
        )
    is_symmetric = weights.get("symmetric", True)
    if kind == "int":
        group.refuse("input_activations")
        is_grouped = weights.choice("strategy", {"group": True, "channel": False})
        return Scheme(
            "int4",
            block=(1, _group(weights, "group_size") if is_grouped else None),
            zero_points=not is_symmetric,
            reordered=is_grouped and weights.get("actorder") in ("group", "dynamic", True),
        )
    if not is_symmetric:
        raise StartupError("config.json: floats with symmetric=False are not supported")
    if bits == 4:  # Whatever it says of the inputs, they keep the model's type.
        return _with_its_group(NVFP4 if group["format"].startswith("nvfp4") else MXFP4, weights)
    if inputs and (inputs.get("type"), inputs.get("num_bits")) != ("float", 8):
        raise StartupError("config.json: the input_activations of FP8 weights must be 8-bit floats")
    scheme = Scheme("fp8", rounds_inputs=bool(inputs))
    if weights.choice("strategy", {"tensor": False, "channel": False, "block": True}):
        return replace(scheme, block=_block(weights, "block_structure"))
    return scheme


def _modelopt(given: ConfigJson) -> tuple[Scheme, Rules]:
    def scheme_of(layer: ConfigJson) -> Scheme:
        layer.refuse("pre_quant_scale")
        scheme = layer.choice("quant_algo", MODELOPT_SCHEMES)
        return _with_its_group(scheme, layer) if scheme == NVFP4 else scheme

    _check_kv_cache_scheme(given)
    if given.get("kv_cache_quant_algo"):
        given.choice("kv_cache_quant_algo", {"FP8": None})
    if "quant_algo" in given and given["quant_algo"] is None:  # Only the cache is quantized.
        return PLAIN, []
    if given.get("quant_algo") != "MIXED_PRECISION":
        return scheme_of(given), []
    if not given.get("quantized_layers"):
        raise StartupError("config.json: MIXED_PRECISION needs quantized_layers")
    modules: dict[Scheme, list[str]] = {}
    for module, layer in given["quantized_layers"].items():
        modules.setdefault(scheme_of(ConfigJson(layer)), []).append(module)
    return PLAIN, [rule for scheme, named in modules.items() for rule in _rules(named, scheme)]


def _awq(given: ConfigJson) -> tuple[Scheme, Rules]:
    given["version"] = str(given.get("version") or given.get("format") or "gemm").lower()
    given.choice("version", {"gemm": None})
    return _int4(given, layout="awq"), []


def _gptq(given: ConfigJson) -> tuple[Scheme, Rules]:
    given.refuse("is_marlin_format", "rotation")
    given.with_defaults(pack_dtype="int32").choice("pack_dtype", {"int32": None})
    given["checkpoint_format"] = given.get("checkpoint_format") or given.get("format") or "gptq"
    layout = given.choice("checkpoint_format", {"gptq": "gptq", "gptq_v2": "gptq_v2"})
    scheme = _int4(given, layout=layout)
    # `dynamic` only changes what is quantized anyway, and Qwen's lists a head that is not.
    rules = [] if given.get("lm_head") else _rules(["lm_head"], PLAIN)
    for entry, changes in (given.get("dynamic") or {}).items():
        is_left_out = entry.startswith("-:")
        changed = PLAIN if is_left_out else _int4(ConfigJson(given | changes), layout=layout)
        rules += _rules(["re:" + entry.removeprefix("-:").removeprefix("+:")], changed)
    if given.get("lm_head"):
        rules += _rules(["lm_head"], scheme)
    if steps := given.get("modules_in_block_to_quantize"):
        return PLAIN, rules + _rules([module for step in steps for module in step], scheme)
    return scheme, rules


def _mxfp4(given: ConfigJson) -> tuple[Scheme, Rules]:
    return MXFP4, []


WRITERS = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}


def _int4(given: ConfigJson, layout: str) -> Scheme:
    """AWQ and GPTQ store zero points even for symmetric weights, and those are what counts."""
    if given.get("bits") != 4:
        raise StartupError(f"config.json: bits={given.get('bits')!r} is not supported; Quire has 4")
    group = None if given.get("group_size") == -1 else _group(given, "group_size")
    reordered = bool(given.get("desc_act") and group and not given.get("static_groups"))
    return Scheme("int4", block=(1, group), zero_points=True, reordered=reordered, layout=layout)


def _group(given: ConfigJson, key: str) -> int:
    if given.size(key) % LEAST_GROUP:
        raise StartupError(
            f"config.json: {key} {given[key]} is not supported; use a multiple of {LEAST_GROUP}"
        )
    return given[key]


def _with_its_group(scheme: Scheme, given: ConfigJson) -> Scheme:
    _, group = scheme.block
    if given.size("group_size", group) != group:
        raise StartupError(
            f"config.json: {scheme.format} has groups of {group}; got group_size "
            f"{given['group_size']}"
        )
    return scheme


def _block(given: ConfigJson, key: str) -> tuple[int, int]:
    match given.get(key):
        case [int(rows), int(columns)] if rows.bit_count() == columns.bit_count() == 1:
            if rows > 0 and columns >= LEAST_GROUP:
                return rows, columns
    raise StartupError(
        f"config.json: {key} {given.get(key)!r} is not supported; use two powers of two, "
        "such as [128, 128]"
    )


def _check_kv_cache_scheme(given: ConfigJson) -> None:
    scheme: Any = given.get("kv_cache_scheme")
    if scheme in (None, {}, "FP8"):
        return
    if not isinstance(scheme, dict) or (scheme.get("type"), scheme.get("num_bits")) != ("float", 8):
        raise StartupError(f"config.json: kv_cache_scheme must be 8-bit floats; got {scheme!r}")
    strategy = ConfigJson(strategy=scheme.get("strategy") or "tensor")
    strategy.choice("strategy", dict.fromkeys(["tensor", "attn_head"]))


def _rules(entries: Iterable[str], scheme: Scheme) -> Rules:
    """An entry is a regex, or else a module's name or its end, perhaps with stars."""
    names = set()
    starred = []
    patterns = []
    for entry in entries:
        name = unwrapped(entry.removeprefix("*")).removesuffix(".")
        if _is_regex(entry):
            patterns.append(entry.removeprefix("re:"))
        elif "*" in entry or any(wrapper in name for wrapper in WRAPPERS):
            before = ".*" if entry.startswith("*") else ""
            starred.append(before + ".*".join(map(re.escape, name.split("*"))))
        else:
            names.add(name)
    if starred:
        patterns.insert(0, rf"(.*\.)?({'|'.join(starred)})(\.|$)")
    rules: Rules = [NameRule(frozenset(names), scheme)] if names else []
    try:
        return rules + [PatternRule(re.compile(pattern), scheme) for pattern in patterns]
    except re.error as error:
        raise StartupError(f"config.json: {error.pattern!r} is not a regex: {error}") from None


def _is_regex(entry: str) -> bool:
    """compressed-tensors marks one, and transformers doesn't."""
    return entry.startswith(("re:", ".*")) or not set(entry).isdisjoint("\\[(|^$+")

"""The unquantized models that the writers begin with, and the logits that they should end with."""

import json
import tempfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

GROUP = 32
TOKENS = torch.randint(32, (24,), generator=torch.Generator().manual_seed(0))
SMALL = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
# The MLP's matrices span two 128 x 128 blocks each way. In RAGGED the second ones are partial.
FEW_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
RAGGED = {"hidden_size": 160, "intermediate_size": 160, **FEW_HEADS}
WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 256, **FEW_HEADS}


def seeded(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def build(dtype, model_type="llama", **sizes):
    config = AutoConfig.for_model(model_type, **SMALL | sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    model.config.architectures = [type(model).__name__]
    fill(model)
    return model.eval()


def fill(model):
    """Seed each parameter from its name, so that rows and blocks all need different scales."""
    for name, parameter in model.named_parameters():
        generator = seeded(name)
        if parameter.ndim == 1:
            values = 0.5 + torch.rand(parameter.shape, generator=generator)
        else:
            values = 0.1 * torch.randn(parameter.shape, generator=generator)
            values *= 0.3 + 1.3 * torch.rand(*parameter.shape[:-1], 1, generator=generator)
            values[..., 128:] *= 0.6
        parameter.copy_(values)


def weights_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def projections(model):
    return {name: layer for name, layer in model.named_modules() if name.endswith("_proj")}


def input_of(name):
    """A name that is the same for the projections that read the same activations."""
    parent, _, leaf = name.rpartition(".")
    first = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}
    return f"{parent}.{first.get(leaf, leaf)}"


def shuffled_groups(name, columns):
    """The group of each column under activation ordering, which depends on the input alone."""
    return (torch.randperm(columns, generator=seeded(input_of(name))) // GROUP).int()


def save_expected(folder, dequantize, original):
    """Save the logits of the checkpoint in `folder`; return its worst matrix's relative error."""
    config = json.loads((folder / "config.json").read_text())
    quantization = config.pop("quantization_config")
    stored = load_file(folder / "model.safetensors")
    weights = {}
    for name in original:
        prefix = name.removesuffix("weight")
        tensors = {k.removeprefix(prefix): v for k, v in stored.items() if k.startswith(prefix)}
        if list(tensors) == ["weight"]:
            assert torch.equal(tensors["weight"], original[name]), name
            weights[name] = tensors["weight"].float()
        else:
            weights[name] = dequantize(prefix[:-1], tensors, quantization).contiguous()
            assert weights[name].dtype == torch.float32, name
    errors = torch.stack([(weights[k] - v).norm() / v.float().norm() for k, v in original.items()])
    assert errors.max() < 0.15, "the library did not read back what it wrote"

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config))
        save_file(weights, Path(scratch, "model.safetensors"), {"format": "pt"})
        model, report = AutoModelForCausalLM.from_pretrained(
            scratch, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report
        logits = model(TOKENS[None]).logits[0]
    save_file({"tokens": TOKENS, "logits": logits}, folder / "expected.safetensors")
    return errors.max().item()

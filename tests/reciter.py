"""A Llama whose weights are set by hand, so that it acts as an agent at any temperature.

It thinks `THOUGHT`. If the prompt has tools and no result yet, it says `PREAMBLE` and calls one,
with the shortest arguments that the grammar allows. Otherwise it says `ANSWER`.
"""

import json

import tokenizers
import torch
import transformers

from tests.tiny import EOS, tiny_tokenizer

THOUGHT = "Hmm, weather."
PREAMBLE = "Checking."
ANSWER = "Sunny é today."
TEMPLATE = r"""
{%- if tools %}
{{- '<|im_start|>system\nCall as <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call>' }}
{{- '\n<tools>' }}{% for tool in tools %}{{ '\n' }}{{ tool | tojson }}{% endfor %}
{{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
{%- if message.role == 'tool' %}
{{- '<|im_start|>user\n<tool_response>\n' + message.content }}
{%- else %}
{{- '<|im_start|>' + message.role + '\n' }}
{%- if message.reasoning_content %}{{ '<think>' + message.reasoning_content + '</think>\n\n' }}
{%- endif %}
{{- message.content }}
{%- for call in message.tool_calls %}
{{- '' if loop.first else '\n' }}
{{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
{%- endfor %}
{%- endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}
{%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""

_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tools>", "<tool_response>"]
_PHRASES = ["Hmm,", "Ġweather.", "Checking.", "Sunny", "ĠÃ", "Ġtoday."]
# What follows each token, best first. After any other, it tries to close whatever is open.
_NEXT = {
    "Ċ": ["<think>"],
    "<think>": ["Hmm,"],
    "Hmm,": ["Ġweather."],
    "Ġweather.": ["</think>"],
    "</think>": ["ĊĊ"],
    "ĊĊ": ["Checking.", "<tool_call>", "Sunny"],
    "Checking.": ["<tool_call>"],
    "Sunny": ["ĠÃ"],  # Half of the é.
    "ĠÃ": ["©"],
    "©": ["Ġtoday."],
}
_CLOSING = [EOS, "}", "]", '"', ",", "true", "1"]
_STEP = 5.0  # Between two ranks. The last norm makes it about 50 in the logits.
_HEAD = 16


def save_reciter(folder):
    tokenizer = _tokenizer()
    ids = tokenizer.get_vocab()
    size = len(ids)
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=320,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        head_dim=_HEAD,
        max_position_embeddings=32768,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        eos_token_id=ids[EOS],
    )
    with torch.random.fork_rng(devices=[]):
        model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    model.model.embed_tokens.weight[:, :size] = torch.eye(size)
    # Each head sets one more dimension to 1 if the prompt holds its marker.
    attention = model.model.layers[0].self_attn
    has_tools, has_result = size, size + 1
    for head, marker in enumerate(["<tools>", "<tool_response>"]):
        still = head * _HEAD + _HEAD - 1  # RoPE barely turns this dimension.
        attention.q_proj.weight[still, :size] = 1
        attention.k_proj.weight[still, ids[marker]] = 1
        attention.v_proj.weight[still, ids[marker]] = config.hidden_size**-0.5
        attention.o_proj.weight[size + head, still] = 1
    logits = model.lm_head.weight  # [next token, this token and the two flags]
    for rank, token in enumerate(reversed(_CLOSING), 1):
        logits[ids[token], :size] = rank * _STEP
    for token, followers in _NEXT.items():
        for rank, follower in enumerate(reversed(followers), len(_CLOSING) + 1):
            logits[ids[follower], ids[token]] = rank * _STEP
    for token in ("Checking.", "<tool_call>"):
        logits[ids[token], :size] -= 20 * _STEP
        logits[ids[token], [has_tools, has_result]] = torch.tensor([20, -20]) * _STEP
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _tokenizer():
    description = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {phrase: id for id, phrase in enumerate(_PHRASES, len(vocabulary))}
    backend = tokenizers.Tokenizer.from_str(json.dumps(description))
    backend.add_tokens(_MARKERS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=EOS, chat_template=TEMPLATE
    )

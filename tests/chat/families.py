"""Small chat templates that write each format as its family's own does, and real ones."""

import functools
import re

import tokenizers

from engine.chat.events import gather
from engine.chat.reply import ReplyPlanner
from engine.text.tokenizer import Tokenizer
from tests.grammar.walker import EOS, Walker
from tests.outside import outside_text
from tests.tiny import tiny_tokenizer

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]"]
MARKERS += ["<|python_tag|>", "[THINK]", "[/THINK]"]
# What the families' vocabularies hold as single tokens.
ALL_MARKERS = MARKERS + re.findall(
    r"\S+",
    """
    <|channel|> <|message|> <|start|> <|end|> <|constrain|> <|eom|> <|channel> <channel|>
    <|tool_call> <tool_call|> <|"|> <arg_key> </arg_key> <arg_value> </arg_value> [CALL_ID]
    <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜>
    <｜tool▁sep｜> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|>
    <|tool_call_end|> <|tool_call_argument_begin|> <minimax:tool_call> </minimax:tool_call>
    <function_calls> </function_calls>
    """,
)

_BARE = "(v if v is string else v | tojson)"
_THINK = "'<think>\n' ~ m.reasoning_content ~ '\n</think>\n\n'"
_GEMMA_VALUE = (
    "{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for w in v %}{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _members(expression):
    return "{% for k, v in f.arguments.items() %}{{ " + expression + " }}{% endfor %}"


def _template(call, *, before="", between="", after="", thought=_THINK, answer="", turn="\n"):
    """`call` is Jinja for the function `f`, and `thought` an expression of the message `m`."""
    return (
        _GEMMA_VALUE + "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}"
        f"{{{{ {turn!r} }}}}{{{{ {thought} if m.reasoning_content }}}}"
        f"{{{{ {answer!r} if m.role == 'assistant' and not m.tool_calls }}}}{{{{ m.content }}}}"
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{{{{ {before!r} if loop.first else {between!r} }}}}{call}{{{{ {after!r} if loop.last }}}}"
        "{% endfor %}{{ m.tool_call_id }}<|im_end|>{% endfor %}"
        f"{{{{ '<|im_start|>assistant' ~ {turn!r} if add_generation_prompt }}}}"
    )


_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
_NAMED = '{"name": "{{ f.name }}", "%s": {{ f.arguments | tojson }}'
SMALL = {
    "hermes": _template("<tool_call>\n" + _NAMED % "arguments" + "}\n</tool_call>", between="\n"),
    "llama3_json": _template(_NAMED % "parameters" + "}", between="; "),
    "mistral": _template(
        _NAMED % "arguments" + ', "id": "{{ c.id }}"}'
        "{{ raise_exception('ids have nine characters') if c.id | length != 9 }}",
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
    ),
    "mistral_args": _template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
        thought="'[THINK]' ~ m.reasoning_content ~ '[/THINK]'",
    ),
    "qwen3_coder": _template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _members(
            "'<parameter=' ~ k ~ '>\n' ~ (v | tojson if v is iterable and v is not string else v)"
            " ~ '\n</parameter>\n'"
        )
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "glm45": _template(
        "<tool_call>{{ f.name }}\n"
        + _members(f"'<arg_key>' ~ k ~ '</arg_key>\n<arg_value>' ~ {_BARE} ~ '</arg_value>\n'")
        + "</tool_call>",
        between="\n",
    ),
    "glm47": _template(
        "<tool_call>{{ f.name }}"
        + _members(f"'<arg_key>' ~ k ~ '</arg_key><arg_value>' ~ {_BARE} ~ '</arg_value>'")
        + "</tool_call>",
        thought="'<think>' ~ m.reasoning_content ~ '</think>'",
    ),
    "minimax_m2": _template(
        '<invoke name="{{ f.name }}">\n'
        + _members(f"""'<parameter name="' ~ k ~ '">' ~ {_BARE} ~ '</parameter>\n'""")
        + "</invoke>\n",
        before="\n<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    "gemma4": _template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thought="'<|channel>thought\n' ~ m.reasoning_content ~ '\n<channel|>'",
    ),
    "olmo3": _template(
        "{{ f.name }}(" + _members("k ~ '=' ~ v | tojson ~ ('' if loop.last else ', ')") + ")",
        before="<function_calls>",
        between="\n",
        after="</function_calls>",
    ),
    "deepseek_v3": _template(
        "{{ '<｜tool▁call▁begin｜>function<｜tool▁sep｜>' + f.name + '\n```json\n' + f.arguments }}"
        "\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    "deepseek_v31": _template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}"
        "<｜tool▁call▁end｜>",
        **_DEEPSEEK,
    ),
    "kimi_k2": _template(
        "<|tool_call_begin|>functions.{{ f.name }}:{{ loop.index0 }}<|tool_call_argument_begin|>"
        "{{ f.arguments | tojson }}<|tool_call_end|>",
        before="<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "openai": _template(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        "{{ f.arguments | tojson }}{% endif %}"
        "{{ raise_exception('text or thinking') if m.content and m.reasoning_content }}",
        thought="'<|channel|>analysis<|message|>' ~ m.reasoning_content ~ "
        "'<|end|><|start|>assistant'",
        answer="<|channel|>final<|message|>",
        turn="",
    ),
    "muse_glimmer": _template(
        "{{ ' to=' }}{{ f.name }}<|message|><atem:function_calls>\n"
        '<atem:invoke name="{{ f.name }}">\n'
        + _members(f"""'<atem:parameter name="' ~ k ~ '">' ~ {_BARE} ~ '</atem:parameter>\n'""")
        + "</atem:invoke>\n</atem:function_calls>",
        between="<|eom|><|start|>assistant",
        thought="' to=self<|message|>' ~ m.reasoning_content ~ '<|eom|><|start|>assistant'",
        answer=" to=user<|message|>",
        turn="",
    ),
}
# Published templates, from llama.cpp's collection and from TRL's, each with its format.
REAL = {
    "Qwen-Qwen2.5-7B-Instruct": "hermes",
    "Qwen-Qwen3-0.6B": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "Qwen3-Coder": "qwen3_coder",
    "Qwen3.5-4B": "qwen3_coder",
    "trl-qwen3_8": "qwen3_coder",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "qwen3_coder",
    "trl-nemotron_3_5_lightning": "qwen3_coder",
    "openai-gpt-oss-120b": "openai",
    "trl-gptoss": "openai",
    "google-gemma-4-31B-it": "gemma4",
    "trl-gemma4": "gemma4",
    "GLM-4.6": "glm45",
    "GLM-4.7-Flash": "glm47",
    "trl-deepseekv3_v4": "deepseek_v3",
    "trl-deepseekv3_v5": "deepseek_v31",
    "deepseek-ai-DeepSeek-V3.1": "deepseek_v31",
    "moonshotai-Kimi-K2": "kimi_k2",
    "MiniMax-M2": "minimax_m2",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral_args",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral_args",
    "trl-mistral_medium_3_5": "mistral_args",
    "meta-llama-Llama-3.1-8B-Instruct": "llama3_json",
    "trl-olmo3_instruct": "olmo3",
    "muse-glimmer": "muse_glimmer",
}


def template_of(name):
    return SMALL.get(name) or outside_text(f"templates/{name}.jinja")


@functools.cache
def vocabulary(markers):
    """`markers` are "spelled" out of ordinary tokens, or are "added" or "special" ones."""
    pretrained = tiny_tokenizer()
    if markers != "spelled":
        special = markers == "special"
        added = [tokenizers.AddedToken(m, special=special, normalized=False) for m in ALL_MARKERS]
        pretrained.add_tokens(added, special_tokens=special)
    return pretrained, Walker(pretrained.backend_tokenizer)


class Model:
    """A template with a vocabulary, and the means to try replies without any weights."""

    def __init__(self, template, markers="special"):
        pretrained, self.walker = vocabulary(markers)
        self.tokenizer = Tokenizer(pretrained, template)
        self.planner = ReplyPlanner(self.tokenizer, self.walker.compiler)

    def render(self, messages, tools=None, **options):
        prepared = self.planner.prepare(messages, tools)
        return self.tokenizer.render_chat(prepared, tools=tools, **options)

    def grammar(self, plan):
        return self.walker.compiler.compile(plan.grammar, frozenset([EOS]), plan.thought_budget)

    def accepts(self, plan, text):
        """Forced text has one spelling in tokens, so it is taken as the grammar spells it."""
        cursor, tokens = self.grammar(plan).cursor(), self.tokenizer.encode(text)
        while tokens and not cursor.is_finished:
            allowed = self.walker.allowed(cursor, may_stop=False)
            if tokens[0] not in allowed:
                rest, forced = self.tokenizer.decode(tokens), self.tokenizer.decode(allowed)
                if len(allowed) > 1 or not rest.startswith(forced):
                    return False
                tokens = allowed + self.tokenizer.encode(rest.removeprefix(forced))
            cursor.advance(tokens.pop(0))
        return not tokens and cursor.is_complete


@functools.cache
def model_of(name, markers="special"):
    return Model(template_of(name), markers)


def read(plan, text, sizes=(1, 2, 3, 7)):
    """The message in `text`, checked to be the same however the text is cut."""
    whole = gather(plan.parser().push(text, last=True))
    for size in sizes:
        parser = plan.parser()
        events = [e for at in range(0, len(text), size) for e in parser.push(text[at : at + size])]
        assert gather(events + parser.push("", last=True)) == whole
    return whole


def tool(name, parameters=None, **fields):
    function = {"name": name, "description": "Does it.", "parameters": parameters, **fields}
    return {"type": "function", "function": function}

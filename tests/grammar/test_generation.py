"""Constraints through the whole engine, checked by jsonschema, `re` and lark."""

import json
import re

import jsonschema
import lark
import pytest

from engine import LLM, SamplingParams
from engine.errors import EngineError, RequestError
from engine.params import StructuredOutputsParams
from tests.grammar.test_lark import SELECT
from tests.grammar.test_schema import OK
from tests.tiny import save_tiny, tiny_tokenizer

EOS_IDS = [2, 1]
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 2},
        "rating": {"type": "integer", "minimum": 1, "maximum": 500},
    },
    "required": ["name", "tags", "rating"],
    "additionalProperties": False,
}
PAIR = 'start: "<" W "," W ">"\nW: /[a-f]{2,6}/'
PHONE = r"\(\d{3}\) \d{3}-\d{4}, extension [a-z]{8,20}"
CHECKS = [
    ({"json": RECORD}, lambda text: jsonschema.validate(json.loads(text), RECORD) is None),
    ({"regex": PHONE}, re.compile(PHONE).fullmatch),
    ({"grammar": SELECT}, lark.Lark(SELECT).parse),
    ({"grammar": PAIR}, lark.Lark(PAIR).parse),
    ({"choice": ["yes", "no"]}, {"yes", "no"}.__contains__),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), eos_token_id=EOS_IDS)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, device="cpu", num_gpu_blocks_override=256) as llm:
        yield llm


def params(constraint, **settings):
    output = constraint and StructuredOutputsParams(**constraint)
    return SamplingParams(**{"max_tokens": 150, "seed": 0} | settings, structured_outputs=output)


def choices(llm, constraint, **settings):
    return llm.generate("Go", params(constraint, **settings), use_tqdm=False)[0].outputs


def token(text):
    (id,) = tiny_tokenizer().encode(text)
    return id


def mixed_batch(llm, **settings):
    """Every kind beside free text; returns all tokens, once the constrained ones are checked."""
    batch = [params(constraint, n=3, **settings) for constraint, _ in CHECKS]
    batch.append(params(None, n=3, max_tokens=40, ignore_eos=True))
    results = llm.generate([f"Prompt {i}" for i in range(len(batch))], batch, use_tqdm=False)
    for (_, check), result in zip(CHECKS, results[:-1], strict=True):
        for choice in result.outputs:
            assert check(choice.text), choice.text
            assert choice.finish_reason == "stop"
    return [list(choice.token_ids) for result in results for choice in result.outputs]


def test_twenty_choices_of_one_shared_grammar_all_parse(llm):
    shared = params({"grammar": SELECT}, temperature=0.7, top_p=0.95, n=10, seed=None)
    results = llm.generate(["Query:", "Query:"], shared, use_tqdm=False)
    outputs = [choice for result in results for choice in result.outputs]
    assert len(outputs) == 20
    assert len({choice.text for choice in outputs}) > 1
    for choice in outputs:
        assert choice.finish_reason == "stop"
        lark.Lark(SELECT).parse(choice.text)


def test_preemption_changes_no_token_of_a_mixed_batch(llm, model):
    with LLM(model, device="cpu", block_size=4, num_gpu_blocks_override=48) as small:
        assert mixed_batch(small) == mixed_batch(llm)
        assert small.get_stats().preemptions > 0


def test_jumping_gives_the_tokens_that_scored_steps_give(llm):
    before = llm.get_stats().jumped_tokens
    stepped = mixed_batch(llm, logprobs=0)
    assert llm.get_stats().jumped_tokens == before
    assert mixed_batch(llm) == stepped
    assert llm.get_stats().jumped_tokens > before + 100


def test_cursors_survive_the_long_rope_recompute(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    save_tiny(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=24)
    with LLM(tmp_path, device="cpu", num_gpu_blocks_override=256) as llm:
        jumped = mixed_batch(llm)
        assert min(map(len, jumped[:9])) > 24
        assert jumped == mixed_batch(llm, logprobs=0)


def test_scores_under_a_grammar_are_the_models_own(llm):
    (result,) = llm.generate("Go", params({"json": RECORD}, logprobs=1), use_tqdm=False)
    tokens, prompt = list(result.outputs[0].token_ids), list(result.prompt_token_ids)
    rescoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    (again,) = llm.generate({"prompt_token_ids": prompt + tokens}, rescoring, use_tqdm=False)
    got, expected = (
        [entry[id].logprob for entry, id in zip(scores, tokens, strict=True)]
        for scores in (result.outputs[0].logprobs, list(again.prompt_logprobs)[len(prompt) :])
    )
    assert got == pytest.approx(expected, abs=1e-4)
    assert max(got) < -1


@pytest.mark.parametrize("stop", [*EOS_IDS, "q"])
def test_no_stop_id_ends_an_incomplete_output(llm, stop):
    schema = {"type": "string", "minLength": 5, "maxLength": 12}
    own = [token(stop)] if stop == "q" else []
    bias = {own[0] if own else stop: 100}
    (choice,) = choices(llm, {"json": schema}, logit_bias=bias, stop_token_ids=own, temperature=0)
    jsonschema.validate(json.loads(choice.text), schema)
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("eos", EOS_IDS)
def test_any_eos_ends_a_complete_output_once_min_tokens_is_reached(llm, eos):
    for least, length in ((0, 2), (7, 7)):
        (choice,) = choices(llm, {"regex": "[0-9]{2,}"}, logit_bias={eos: 100}, min_tokens=least)
        assert (len(choice.text), choice.token_ids[-1]) == (length, eos)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize("settings", [{"min_tokens": 30, "logprobs": 1}, {"ignore_eos": True}])
@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": "[0-9]{2}"},
        {"grammar": 'start: /[0-9]/ /[0-9]/\n%ignore "\\t"'},
        {"grammar": "start: /[0-9][0-9]+?/"},
        {"json": {"type": "integer", "minimum": 10, "maximum": 99}, "whitespace_pattern": " ?"},
    ],
)
def test_a_finished_grammar_ends_the_output_whatever_would_prolong_it(llm, constraint, settings):
    settings |= {"logit_bias": {token("\t"): -100}, "skip_special_tokens": False}
    (choice,) = choices(llm, constraint, **settings)
    assert re.fullmatch("[0-9]{2}", choice.text)
    assert choice.finish_reason == "stop"


def test_with_ignore_eos_an_open_grammar_runs_to_max_tokens(llm):
    (choice,) = choices(
        llm, {"regex": "[0-9]+"}, ignore_eos=True, logit_bias={2: 100}, max_tokens=9
    )
    assert re.fullmatch("[0-9]{9}", choice.text)
    assert choice.finish_reason == "length"


def test_logit_bias_neither_pads_nor_bans_what_is_forced(llm):
    bias = {token(" "): 100, token("\n"): 100, token("k"): -100, token("f"): 100}
    for layout in (None, r"\s{1,4}"):
        (choice,) = choices(llm, {"json": OK, "whitespace_pattern": layout}, logit_bias=bias)
        assert (json.loads(choice.text), choice.finish_reason) == ({"ok": False}, "stop")


def test_max_tokens_and_stop_strings_cut_forced_text(llm):
    (choice,) = choices(llm, {"regex": "one two three four"}, stop=["wo thr"])
    assert (choice.text, choice.finish_reason) == ("one t", "stop")
    (choice,) = choices(llm, {"regex": "abcd"}, max_tokens=2)
    assert (choice.text, choice.finish_reason) == ("ab", "length")


def test_a_matcher_that_fails_is_an_error_and_the_engine_goes_on(llm):
    with pytest.raises(EngineError, match="stop token"):
        choices(llm, {"regex": "xyz"}, stop_token_ids=[token("y")])
    with pytest.raises(RequestError, match="malformed"):
        choices(llm, {"regex": "(ab"})
    assert choices(llm, {"regex": "xyz"})[0].text == "xyz"


class CountUp:
    """Asks for the digits in turn, by a count of its own calls."""

    def __init__(self):
        self.zero, self.calls = token("0"), 0

    def __call__(self, token_ids, logits):
        assert len(token_ids) == self.calls
        logits[self.zero + self.calls] += 1000
        self.calls += 1
        return logits


def test_each_sequence_has_its_own_logits_processor_which_a_grammar_overrules(llm):
    counter = CountUp()
    for constraint, text in ((None, "01234"), ({"regex": r"\d\dx\d\d"}, "01x34")):
        shared = params(constraint, n=3, max_tokens=5, logits_processors=[counter])
        results = llm.generate(["a", "a"], shared, use_tqdm=False)
        assert [choice.text for result in results for choice in result.outputs] == [text] * 6
    assert counter.calls == 0

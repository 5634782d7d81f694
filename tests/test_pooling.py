"""`LLM.embed` and `LLM.score` against transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import normalize

from engine import LLM, RequestError, StartupError
from tests.models.harness import TOLERANCE, distance, edit_config, load_reference, reference_logits
from tests.pooling import NO, YES, add_modules, hidden_states, save_embedder, save_reranker
from tests.tiny import draw_weights, save_tiny

TEXTS = ["a", "the rain in the north " * 6, "the rain in the north " * 5 + "ended"]
POOLED = {
    "lasttoken": lambda states: states[-1],
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: normalize(torch.arange(1.0, len(states) + 1), 1, 0) @ states,
}


def start(folder, **settings):
    small = {"device": "cpu", "num_gpu_blocks_override": 128, "max_num_batched_tokens": 24}
    return LLM(folder, **small | settings)


def error(outputs, folder, pool):
    ours = torch.tensor([output.outputs.embedding for output in outputs])
    theirs = [pool(hidden_states(folder, output.prompt_token_ids)) for output in outputs]
    return distance(ours, torch.stack(theirs))


def last_unit(states):
    return normalize(states[-1], dim=0)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_the_last_token_is_embedded_through_chunks_and_the_cache(tmp_path, family):
    with start(save_embedder(tmp_path, family)) as llm:
        outputs = llm.embed(TEXTS) + llm.embed(TEXTS[1], prompt_name="query")
        short = llm.embed(TEXTS, dimensions=16)
        with pytest.raises(RequestError, match="only embeds or scores"):
            llm.generate("Hello")
    assert error(outputs, tmp_path, last_unit) < TOLERANCE
    assert error(outputs, tmp_path, lambda states: last_unit(states[:-1])) > 100 * TOLERANCE
    assert error(short, tmp_path, lambda states: last_unit(states[:, :16])) < TOLERANCE
    assert short[1].num_cached_tokens >= 48
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert outputs[-1].prompt_token_ids == tokenizer.encode("Query: " + TEXTS[1])


@pytest.mark.parametrize("mode", POOLED)
def test_each_mode_equals_transformers_also_when_the_prompt_is_cached(tmp_path, mode):
    add_modules(save_embedder(tmp_path), ("Pooling", {"pooling_mode": mode}))
    with start(tmp_path) as llm:
        assert error(llm.embed(TEXTS) + llm.embed(TEXTS), tmp_path, POOLED[mode]) < TOLERANCE


def test_a_dense_module_a_default_prompt_and_its_exclusion_are_followed(tmp_path):
    pooling = {"pooling_mode": "mean", "include_prompt": False}
    dense = {"activation_function": "torch.nn.modules.activation.Tanh"}
    settings = {"prompts": {"own": "Topic:"}, "default_prompt_name": "own"}
    add_modules(save_embedder(tmp_path), ("Pooling", pooling), ("Dense", dense), **settings)
    linear = torch.nn.Linear(64, 24).requires_grad_(False)
    save_file(linear.state_dict(prefix="linear."), tmp_path / "2_Dense/model.safetensors")
    with start(tmp_path) as llm:
        outputs = llm.embed(TEXTS)
    assert error(outputs, tmp_path, lambda states: linear(states[6:].mean(0)).tanh()) < TOLERANCE


def test_a_cut_text_keeps_the_token_that_is_pooled(tmp_path):
    with start(save_embedder(tmp_path), max_model_len=32) as llm:
        [cut] = llm.embed(TEXTS[1], truncate_prompt_tokens=-1)
        whole = llm.get_tokenizer().encode(TEXTS[1])
        with pytest.raises(RequestError, match="maximum context length is 32"):
            llm.embed(TEXTS[1])
    assert cut.prompt_token_ids == [*whole[:31], 0]


def test_an_embedding_model_scores_by_similarity_with_its_prompts(tmp_path):
    with start(save_embedder(tmp_path)) as llm:
        scores = [output.outputs.score for output in llm.score("rain", TEXTS)]
        query, *documents = (each.outputs.embedding for each in llm.embed(["Query: rain", *TEXTS]))
    assert scores == pytest.approx(
        (torch.tensor(documents) @ torch.tensor(query)).tolist(), abs=1e-5
    )


def verdicts(folder, outputs):
    model = load_reference(folder)
    logits = [reference_logits(model, output.prompt_token_ids)[-1] for output in outputs]
    return [row[[NO, YES]].softmax(0)[1].item() for row in logits]


def test_a_reranker_gives_the_probability_of_yes_after_its_template(tmp_path):
    with start(save_reranker(tmp_path)) as llm:
        outputs = llm.score("rain", TEXTS, instruction="Judge", truncate_prompt_tokens=60)
        texts = [llm.get_tokenizer().decode(output.prompt_token_ids) for output in outputs]
        with pytest.raises(RequestError, match="scores pairs only"):
            llm.embed("rain")
    scores = [output.outputs.score for output in outputs]
    assert scores == pytest.approx(verdicts(tmp_path, outputs), abs=TOLERANCE)
    assert texts[0] == "Judge: <|im_start|>rain<|im_end|><|im_start|>a<|im_end|>Relevant?"
    assert len(outputs[1].prompt_token_ids) == 60
    assert texts[1].endswith("<|im_end|>Relevant?")


def test_vllms_overrides_make_a_reranker_of_a_language_model(tmp_path):
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    save_reranker(tmp_path, has_files=False)
    with start(tmp_path, hf_overrides=overrides, runner="pooling") as llm:
        outputs = llm.score(["one ", "two ", "three "], TEXTS)
        assert llm.get_tokenizer().decode(outputs[0].prompt_token_ids) == "one a"
    scores = [output.outputs.score for output in outputs]
    assert scores == pytest.approx(verdicts(tmp_path, outputs), abs=TOLERANCE)


def test_a_classifier_with_one_label_is_a_reranker(tmp_path):
    config = transformers.AutoConfig.from_pretrained(save_tiny(tmp_path, "qwen3"), num_labels=1)
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    draw_weights(model)
    model.save_pretrained(tmp_path)
    with start(tmp_path) as llm:
        outputs = llm.score("rain", TEXTS)
    expected = [reference_logits(model, each.prompt_token_ids).sigmoid().item() for each in outputs]
    assert [output.outputs.score for output in outputs] == pytest.approx(expected, abs=TOLERANCE)


def test_a_template_that_drops_the_pair_is_named(tmp_path):
    llm = start(save_reranker(tmp_path), chat_template="{{ messages[0].content }}")
    with llm, pytest.raises(RequestError, match="leaves out the document message"):
        llm.score("rain", "snow")


def test_a_chat_model_embeds_only_when_it_is_asked_to(tmp_path):
    with start(save_tiny(tmp_path)) as llm, pytest.raises(RequestError, match="--runner pooling"):
        llm.embed("rain")
    with start(tmp_path, runner="pooling") as llm:
        assert error(llm.embed(TEXTS), tmp_path, last_unit) < TOLERANCE


@pytest.mark.parametrize(
    ("module", "named"),
    [
        (("Pooling", {"pooling_mode_cls_token": True}), "'cls'"),
        (("Pooling", {"pooling_mode": ["mean", "lasttoken"]}), "'mean and lasttoken'"),
        (("Pooling", None), "lacks its config.json"),
        (("Router", {}), "'Router'"),
        (("Dense", {}), "needs its weights"),
        (("LogitScore", {"true_token_id": 999}), "not in the vocabulary"),
        (("LogitScore", {}), "true_token_id"),
    ],
)
def test_files_that_cannot_be_followed_are_refused_by_name(tmp_path, module, named):
    with pytest.raises(StartupError, match=named):
        start(add_modules(save_tiny(tmp_path), module), runner="pooling")


def test_a_language_model_with_such_files_still_generates(tmp_path, caplog):
    with start(add_modules(save_tiny(tmp_path), ("Router", {}))) as llm:
        assert llm.generate("Hello")[0].finished
    assert "'Router' is not supported" in caplog.text


def test_a_class_that_may_look_both_ways_is_refused(tmp_path):
    edit_config(save_embedder(tmp_path), architectures=["Qwen3BiModel"])
    with pytest.raises(StartupError, match="Qwen3BiModel"):
        start(tmp_path)
    edit_config(tmp_path, architectures=["Qwen3Model"], auto_map={"AutoModel": "own.Model"})
    with pytest.raises(StartupError, match="code of its own"):
        start(tmp_path)


def test_files_saved_with_a_bom_and_crlf_give_the_same_embedding(tmp_path):
    with start(save_embedder(tmp_path)) as llm:
        [clean] = llm.embed("rain")
    for name in "modules.json", "1_Pooling/config.json", "config_sentence_transformers.json":
        text = json.dumps(json.loads((tmp_path / name).read_text()), indent=1)
        (tmp_path / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    with start(tmp_path) as llm:
        assert llm.embed("rain")[0].outputs == clean.outputs


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["lasttoken", "weightedmean"])
def test_on_a_gpu_embeddings_and_scores_equal_transformers(tmp_path, mode):
    folder = add_modules(save_embedder(tmp_path / "one"), ("Pooling", {"pooling_mode": mode}))
    settings = {"device": "cuda", "dtype": "float32", "max_num_seqs": 4, "enforce_eager": False}
    with start(folder, **settings | {"enforce_eager": mode == "lasttoken"}) as llm:
        assert error(llm.embed(TEXTS), folder, POOLED[mode]) < TOLERANCE
    with start(folder := save_reranker(tmp_path / "other"), **settings) as llm:
        outputs = llm.score("rain", TEXTS)
    scores = [output.outputs.score for output in outputs]
    assert scores == pytest.approx(verdicts(folder, outputs), abs=TOLERANCE)

"""Runs the examples in the API's manual pages on the tiny model, and checks their tables."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from engine import params
from engine.api import limits
from engine.grammar import limits as grammar_limits
from engine.text.chat import MAX_TEMPLATE_SECONDS
from tests.conftest import SMALL_MODEL

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, url, model):
    """(language, code) of each example, aimed at the test's own server and model."""
    text = (DOCS / page).read_text().replace("http://127.0.0.1:8000", url)
    assert set(re.findall(r"https?://[\w.:]+", text)) <= {url}
    return re.findall(r"```(python|sh)\n(.*?)```", text.replace(SMALL_MODEL, str(model)), re.S)


def run_shell(code, **variables):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path} | variables
    subprocess.run(["bash", "-ec", code], check=True, env=environment)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("api.md", '"tokens":['),
        ("responses.md", "output_tokens="),
        ("messages.md", "input_tokens="),
        ("scores.md", "Snow is square -"),
        ("batch.md", '"custom_id":"snow"'),
        ("python.md", "]\n["),
        ("../README.md", '"finish_reason"'),
    ],
)
def test_the_examples_run(server, api_model, tmp_path, monkeypatch, capfd, page, printed):
    monkeypatch.chdir(tmp_path)
    for language, code in examples(page, server.url, api_model):
        if language == "python":
            exec(code, {})
        elif not code.startswith(("lm_eval", "make")):  # Those need a real model or a new .venv.
            run_shell(code)
    assert printed in capfd.readouterr().out
    if page == "batch.md":
        assert (tmp_path / "results.jsonl").read_text().count('"status_code":200') == 2


def test_the_stated_limits_are_the_enforced_ones():
    stated = dict(re.findall(r"^\| (.+?) \| (.+?) \|$", (DOCS / "limits.md").read_text(), re.M))
    counts = {
        "JSON depth": limits.MAX_JSON_DEPTH,
        "JSON values": limits.MAX_JSON_VALUES,
        "Numbers in one JSON array": limits.MAX_JSON_NUMBERS,
        "JSON arrays, objects and keys": limits.MAX_JSON_PARTS,
        "JSON strings": limits.MAX_JSON_STRINGS,
        "Fields of the body, or of one message": limits.MAX_FIELDS,
        "Prompts": limits.MAX_PROMPTS,
        "Texts times the size of their embeddings": limits.MAX_EMBEDDED_VALUES,
        "Prompts times `n`": limits.MAX_SEQUENCES,
        "Tokens in all prompts": limits.MAX_PROMPT_TOKENS,
        "Prompt scores among those": limits.MAX_PROMPT_SCORES,
        "Choices times the characters of their grammar": limits.MAX_GRAMMAR_COPIES,
        "Messages": limits.MAX_MESSAGES,
        "Roles other than OpenAI's": limits.MAX_OWN_ROLES,
        "Characters for `/tokenize` or a count of tokens": limits.MAX_TOKENIZE_CHARACTERS,
        "`n`": params.MAX_CHOICES,
        "Stop strings": params.MAX_STOP_STRINGS,
        "Characters in a stop string": params.MAX_STOP_LENGTH,
        "Stop ids": params.MAX_STOP_IDS,
        "`logit_bias` entries": params.MAX_LOGIT_BIAS,
        "Characters in a constraint, or in all tools": grammar_limits.MAX_TEXT,
        "Depth of a schema": grammar_limits.MAX_DEPTH,
        "Sequences": limits.MAX_HELD_SEQUENCES,
        "Tools": grammar_limits.MAX_TOOLS,
    }
    expected = {name: f"{count:,}" for name, count in counts.items()} | {
        "Body": f"{limits.MAX_BODY_BYTES >> 20} MiB",
        "Bytes in their bodies": f"{limits.MAX_HELD_BYTES >> 20} MiB",
        "Echoed text in all choices, as JSON": f"{limits.MAX_ECHO_BYTES >> 20} MiB",
        "Uploaded file": f"{limits.MAX_UPLOAD_BYTES >> 30} GiB",
        "Time in the chat template": f"{MAX_TEMPLATE_SECONDS:g} s",
        "Processor time to compile a constraint": f"{grammar_limits.COMPILE_SECONDS:g} s",
        "Memory to compile a constraint": f"{grammar_limits.COMPILE_BYTES >> 30} GiB",
    }
    assert {name: stated[name] for name in expected} == expected


def test_links_between_pages_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
                ]
                assert anchor in slugs, (page.name, file, anchor)

"""Legal requests at every limit, eight at once, under a cap of 3 GiB.

No process may allocate more. All of them together stay under it too: in all without Ray, and with
Ray beyond what they take when idle, which is 2 GiB.
"""

import json
import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from engine import params
from engine.api import limits
from engine.grammar import limits as grammar_limits
from tests.cluster.running import eventually, quire_serve
from tests.tiny import save_tiny

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

CAP = 3 * 2**30
CONTEXT = 8192
KEYS = [f"key{number}" for number in range(8)]
WIDE = "🙂"  # With one of these, Python takes four bytes for each character of a text.
FULL = limits.MAX_BODY_BYTES - 2**10
STOPS = [f"{number:{params.MAX_STOP_LENGTH}}" for number in range(params.MAX_STOP_STRINGS)]


def completion(prompt, **fields):
    return "/v1/completions", {"prompt": prompt, "max_tokens": 1} | fields


def chat(*messages, **fields):
    usual = {"messages": messages, "max_tokens": 1, "truncate_prompt_tokens": 8}
    return "/v1/chat/completions", usual | fields


def said(content, role="user", **fields):
    return {"role": role, "content": content} | fields


def called(arguments):
    return said("", "assistant", tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


def nested(depth, wrap):
    return wrap(nested(depth - 1, wrap)) if depth else {"type": "null"}


def tool(number):
    return {"function": {"name": f"tool{number}", "parameters": {"properties": {"size": {}}}}}


def scored(forms, **fields):
    """The same prompt, for as many choices as the limit on scores allows."""
    n = limits.MAX_PROMPT_SCORES // (forms * 21 * 1000)
    return completion([280] * 1000, n=n, **fields)


CASES = {
    "body in a prompt": lambda: completion(WIDE + "a" * FULL, truncate_prompt_tokens=8),
    "body in an echoed message": lambda: chat(
        said("a"),
        said(WIDE + "a" * FULL, "assistant"),
        continue_final_message=True,
        echo=True,
        n=limits.MAX_ECHO_BYTES // limits.MAX_BODY_BYTES,
    ),
    "streamed echo": lambda: chat(
        said("a" * (limits.MAX_ECHO_BYTES // 800 - 2), "assistant"), echo=True, n=800, stream=True
    ),
    "messages": lambda: chat(*[said(WIDE + "a" * 2000)] * limits.MAX_MESSAGES),
    "arguments of a past call": lambda: chat(
        called("[" + "{}," * (limits.MAX_JSON_VALUES // 2 - 1) + "0]"), said("a")
    ),
    "JSON of every shape": lambda: completion(
        "a",
        metadata={
            "numbers": [[0.5] * limits.MAX_JSON_NUMBERS] * 2 + [[0.5] * 900_000],
            "strings": ["ab"] * (limits.MAX_JSON_STRINGS - 1000),
            "parts": [{}] * (limits.MAX_JSON_PARTS - 2000),
            "deep": nested(limits.MAX_JSON_DEPTH - 3, lambda inner: [inner]),
        },
        **{f"field{number}": 0 for number in range(limits.MAX_FIELDS - 3)},
    ),
    "ids in all prompts": lambda: completion(
        [[280] * (CONTEXT - 1)] * (limits.MAX_JSON_VALUES // CONTEXT)
    ),
    "tokens in all prompts": lambda: completion(
        ["ðŁé" * 1600] * (limits.MAX_PROMPT_TOKENS // (CONTEXT - 192))
    ),
    "prompts, choices, stops and biases": lambda: completion(
        ["a"] * limits.MAX_PROMPTS,
        n=limits.MAX_SEQUENCES // limits.MAX_PROMPTS,
        stop=STOPS,
        stop_token_ids=[*range(params.MAX_STOP_IDS)],
        logit_bias={
            f"{number % 285:0{3 + number // 285}}": 1 for number in range(params.MAX_LOGIT_BIAS)
        },
    ),
    "prompt ids to return": lambda: completion(
        [280] * (limits.MAX_PROMPT_ENTRIES // params.MAX_CHOICES),
        n=params.MAX_CHOICES,
        return_token_ids=True,
    ),
    "prompt scores": lambda: scored(1, prompt_logprobs=20),
    "streamed prompt scores in both forms": lambda: scored(
        2, prompt_logprobs=20, echo=True, logprobs=20, stream=True
    ),
    "choices under the longest constraint": lambda: completion(
        "a",
        n=limits.MAX_GRAMMAR_COPIES // grammar_limits.MAX_TEXT,
        guided_choice=[f"{number:x>1000}" for number in range(grammar_limits.MAX_TEXT // 1010)],
    ),
    "choices under the deepest schema": lambda: completion(
        "a",
        n=params.MAX_CHOICES,
        guided_json=nested(grammar_limits.MAX_DEPTH - 1, lambda inner: {"items": inner}),
    ),
    "choices with all tools": lambda: chat(
        said("a"),
        n=limits.MAX_GRAMMAR_COPIES // 177_000,
        tools=[*map(tool, range(grammar_limits.MAX_TOOLS))],
        tool_choice="required",
    ),
    "tokenize": lambda: ("/tokenize", {"prompt": "a" * limits.MAX_TOKENIZE_CHARACTERS}),
    "tokenize short words": lambda: (
        "/tokenize",
        {"prompt": "a," * (limits.MAX_TOKENIZE_CHARACTERS // 2), "return_token_strs": True},
    ),
    "tokenize one run": lambda: ("/tokenize", {"prompt": " " * limits.MAX_TOKENIZE_CHARACTERS}),
    "detokenize": lambda: ("/detokenize", {"tokens": [1] * limits.MAX_JSON_NUMBERS}),
}
ON_DEMAND = pytest.mark.skipif("not config.option.eight_of_each", reason="needs --eight-of-each")
ON_RAY = pytest.param([], id="ray", marks=pytest.mark.fault)


@pytest.fixture(scope="module", params=[pytest.param(["--standalone"], id="standalone"), ON_RAY])
def capped(request, tmp_path_factory, _private_ray):
    sizes = {"num_hidden_layers": 1, "hidden_size": 16, "max_position_embeddings": CONTEXT}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    model = save_tiny(tmp_path_factory.mktemp("capped"), **sizes, **heads)
    keys = model / "keys.yaml"
    keys.write_text(json.dumps({key: {"key": key} for key in KEYS}))
    flags = ["--device", "cpu", "--num-gpu-blocks-override", 4096, "--api-keys-file", keys]
    with quire_serve(model, *request.param, *flags) as server:
        server.process = psutil.Process(server.running.process.pid)
        server.allowance = 0 if request.param else resident(server)
        for process in processes(server):
            process.rlimit(resource.RLIMIT_DATA, (CAP, CAP))
        yield server


def processes(server):
    return [server.process, *server.process.children(recursive=True)]


def resident(server):
    return sum(process.memory_info().rss for process in processes(server))


def peak(server):
    """Each process's highest resident memory, as if all had it at the same time."""
    total = 0
    for process in processes(server):
        with suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text()
            total += sum(1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", status))
    return total


def post(server, key, route, data):
    """The end of a reply that is read and not kept."""
    with server.http.stream(
        "POST", route, content=data, headers={"Authorization": f"Bearer {key}"}, timeout=None
    ) as response:
        ending = b""
        for part in response.iter_raw():
            ending = (ending + part[-300:])[-300:]
    assert response.status_code == 200, ending
    return ending


def eight_at_once(server, ask):
    for process in processes(server):
        with suppress(OSError):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets its peak.
    most = 0
    with ThreadPoolExecutor(len(KEYS)) as pool:
        calls = [pool.submit(ask, key) for key in KEYS]
        while wait(calls, timeout=0.5).not_done:
            most = max(most, peak(server))
    most = max(most, peak(server))
    print(f"peak: {most >> 20} MiB, of which {server.allowance >> 20} MiB are the idle cluster's")
    results = [call.result() for call in calls]
    assert most < CAP + server.allowance
    return results


def compact(body):
    return json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()


def answer_all(server, cases):
    made = {case: CASES[case]() for case in set(cases)}
    data = {case: compact(body) for case, (_, body) in made.items()}

    def ask(key):
        case = cases[KEYS.index(key)]
        route, body = made[case]
        ending = post(server, key, route, data[case])
        assert ending.endswith(b"[DONE]\n\n" if body.get("stream") else b"}")

    eight_at_once(server, ask)


@pytest.mark.parametrize("first", range(3))
def test_eight_requests_at_different_limits_are_all_answered(capped, first):
    answer_all(capped, [*CASES, *CASES][first::3][:8])


@ON_DEMAND
@pytest.mark.parametrize("case", CASES)
def test_eight_requests_at_one_limit_are_all_answered(capped, case):
    answer_all(capped, [case] * 8)


def test_eight_batches_of_the_longest_line_are_all_answered(capped):
    route, body = CASES["body in a prompt"]()
    data = compact({"custom_id": "long", "url": route, "body": body}) + b"\n"

    def run(key):
        client = capped.openai.with_options(api_key=key)
        file = client.files.create(file=("in.jsonl", data), purpose="batch")
        id = client.batches.create(
            input_file_id=file.id, endpoint=route, completion_window="24h"
        ).id
        eventually(lambda: client.batches.retrieve(id).status not in ("validating", "in_progress"))
        return client.batches.retrieve(id).request_counts.completed

    assert eight_at_once(capped, run) == [1] * 8


@ON_DEMAND
def test_eight_of_the_largest_uploads_are_all_kept(capped, tmp_path):
    size = limits.MAX_UPLOAD_BYTES - 2**10
    with open(tmp_path / "holes", "wb") as file:
        file.truncate(size)

    def upload(key):
        files = capped.openai.with_options(api_key=key).files
        with open(tmp_path / "holes", "rb") as content:
            file = files.create(file=content, purpose="batch")
        files.delete(file.id)
        return file.bytes

    assert eight_at_once(capped, upload) == [size] * 8

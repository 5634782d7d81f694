"""A server under a seeded mix of every feature, disconnects and bad requests.

    python -m benchmarks.soak MODEL --minutes 20                 # with a pool that is too small
    python -m benchmarks.soak MODEL --faults --pool-pages 8192   # with two replicas, and faults

It fails on a 5xx, a wrong status, a hang, a page that stays taken, or memory that grows after the
first third. Flags that aren't listed here go to `quire serve`.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import sys
import time
from collections import Counter
from typing import Any

import httpx

from benchmarks.faults import RANK, Faults, titled
from benchmarks.server import server_bytes, serving

HANG_S = 300
MOST_GROWTH = 1.05
BUSY_S, LULL_S = 25, 5  # Batches run only when interactive requests leave room.
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOL = {"type": "function", "function": {"name": "set_lamp", "parameters": SCHEMA}}
FEATURES: list[dict[str, Any]] = [
    {},
    {"temperature": 0},
    {"n": 4, "seed": 1},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
    {"presence_penalty": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"logit_bias": {"7": 5}, "min_tokens": 4},
    {"stop": ["e ", "\n"]},
    {"prompt_logprobs": 2},
    {"cache_salt": "tenant", "priority": 1},
    {"truncate_prompt_tokens": 8, "return_token_ids": True},
    {"guided_json": SCHEMA},
    {"response_format": {"type": "json_object"}},
    {"guided_choice": ["yes", "no"], "n": 3},
    {"guided_regex": "[a-f]{2,40}", "n": 2},
    {"guided_grammar": 'start: "<" W ("," W)* ">"\nW: /[a-f]{2,6}/'},
]
CHAT_FEATURES: list[dict[str, Any]] = [
    {"logprobs": True, "top_logprobs": 5},
    {"tools": [TOOL], "tool_choice": "required"},
    {"tools": [TOOL]},
]
COMPLETION_FEATURES: list[dict[str, Any]] = [
    {"echo": True, "logprobs": 3},
    {"echo": True, "logprobs": 1, "max_tokens": 0},
    {"logprobs": 2, "logprobs_mode": "processed", "top_k": 5},
    {"prompt": [[5, 6, 7], [5, 6, 8, 9]], "n": 2},
]
MISTAKES: list[dict[str, Any]] = [
    {"temperature": -1},
    {"max_tokens": 10**9},
    {"n": "two"},
    {"guided_regex": "(ab"},
    {"guided_json": {"type": "object", "properties": {"size": 12}}},
    {"logit_bias": {"99999999": 1}},
]


def draw_request(draw: random.Random) -> tuple[str, dict[str, Any], int]:
    """A route, a body and the status that it should get."""
    shared = "the " * draw.choice([0, 20, 60])
    text = shared + draw.randbytes(draw.randint(1, 60)).hex()
    body: dict[str, Any] = {"max_tokens": draw.randint(4, 96), "stream": draw.random() < 0.5}
    if draw.random() < 0.5:
        route = "/v1/chat/completions"
        features = FEATURES + CHAT_FEATURES
        body["messages"] = [{"role": "user", "content": text}]
    else:
        route = "/v1/completions"
        features = FEATURES + COMPLETION_FEATURES
        body["prompt"] = text
    if draw.random() < 0.1:
        return route, body | draw.choice(MISTAKES), 400
    if draw.random() < 0.1:
        return "/v1/completions", draw_scoring(draw), 200
    return route, body | draw.choice(features), 200


def draw_scoring(draw: random.Random) -> dict[str, Any]:
    """Endings of one new context. Its pages stay in the cache, each with its scores."""
    context = draw.choices(range(3, 256), k=draw.randint(100, 900))
    prompts = [context + draw.choices(range(3, 256), k=20) for _ in range(2)]
    return {"prompt": prompts, "max_tokens": 1, "prompt_logprobs": 20, "stream": False}


async def ask(http: httpx.AsyncClient, draw: random.Random) -> str:
    route, body, status = draw_request(draw)
    leaves = draw.random() < 0.1
    try:
        async with asyncio.timeout(draw.random() / 2 if leaves else HANG_S):
            response = await http.post(route, json=body)
    except TimeoutError:
        return "disconnected" if leaves else f"FAULT: hung on {body}"
    except httpx.TransportError as error:
        return f"FAULT: {error!r}"
    if response.status_code != status:
        return f"FAULT: {response.status_code} {response.text[:200]}"
    if status == 200 and body["stream"] and not response.text.endswith("data: [DONE]\n\n"):
        return f"FAULT: a stream ended with {response.text[-200:]}"
    return "answered" if status == 200 else "refused"


async def run_batch(http: httpx.AsyncClient, draw: random.Random) -> str:
    """Eight lines through /v1/batches. Exactly the mistakes and other routes must fail."""
    url = "/v1/completions"
    drawn = [draw_request(draw) for _ in range(8)]
    lines = [
        json.dumps({"custom_id": str(number), "url": route, "body": body | {"stream": False}})
        for number, (route, body, _) in enumerate(drawn)
    ]
    upload = {"file": "\n".join(lines).encode()}
    file = (await http.post("/v1/files", files=upload, data={"purpose": "batch"})).json()
    asked = {"input_file_id": file["id"], "endpoint": url}
    batch = (await http.post("/v1/batches", json=asked)).json()
    deadline = time.monotonic() + HANG_S
    while batch["status"] in ("validating", "in_progress") and time.monotonic() < deadline:
        await asyncio.sleep(1)
        batch = (await http.get(f"/v1/batches/{batch['id']}")).json()
    good = sum((route, status) == (url, 200) for route, _, status in drawn)
    expected = {"total": len(lines), "completed": good, "failed": len(lines) - good}
    return "batches" if batch["request_counts"] == expected else f"FAULT: {batch}"


async def by_replica(http: httpx.AsyncClient, name: str) -> list[float]:
    lines = re.findall(rf"^quire_{name}{{.*}} (\S+)$", (await http.get("/metrics")).text, re.M)
    return list(map(float, lines))


async def total(http: httpx.AsyncClient, name: str) -> float:
    return sum(await by_replica(http, name))


async def strike_and_recover(http: httpx.AsyncClient, faults: Faults) -> str:
    """It has recovered when the victim is gone, a new rank is up and every replica has work."""
    old_ranks = set(titled(RANK))
    name, victim = faults.strike()

    async def has_recovered() -> bool:
        # A replica that has lost its driver still reports its last figures for a while.
        if victim.is_running() or old_ranks.issuperset(titled(RANK)):
            return False
        return sum(map(bool, await by_replica(http, "running_sequences"))) >= 2

    deadline = time.monotonic() + HANG_S
    while not await has_recovered():
        if time.monotonic() > deadline:
            return f"FAULT: no recovery from a {name}"
        await asyncio.sleep(0.5)
    return name


async def soak(
    url: str, seconds: float, clients: int, seed: int, faults: Faults | None
) -> dict[str, Any]:
    outcomes = Counter[str]()
    memory: list[int] = []
    end = time.monotonic() + seconds
    is_striking = faults is not None  # Only traffic shows a recovery, so it outlasts the last.

    async def keep_asking(client: int) -> None:
        draw = random.Random(f"{seed} {client}")
        while is_striking or time.monotonic() < end:
            outcomes[await (ask if client else run_batch)(http, draw)] += 1
            left_of_cycle = (end - time.monotonic()) % (BUSY_S + LULL_S)
            if client and left_of_cycle < LULL_S:
                await asyncio.sleep(left_of_cycle)

    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits) as http:
        asking = asyncio.gather(*map(keep_asking, range(1 + clients)))
        while not asking.done():
            await asyncio.wait([asking], timeout=faults.calm_s if faults else seconds / 60)
            memory.append(server_bytes())
            if faults and faults.is_due(seconds_left=end - time.monotonic()):
                outcomes[await strike_and_recover(http, faults)] += 1
            else:
                is_striking = False
        await asking
        pages = await total(http, "kv_pages")
        for _ in range(30):
            if not (taken := pages - await total(http, "kv_free_pages")):
                break
            await asyncio.sleep(1)
        preemptions = await total(http, "preemptions_total")
        moves = await total(http, "moved_requests_total")
    samples = len(memory)
    # A sixth of the run each: after the first quarter, which warms up, and at the end.
    warm = statistics.median(memory[samples // 4 : samples * 5 // 12 + 1])
    last = statistics.median(memory[samples * 5 // 6 :])
    has_failed = any(outcome.startswith("FAULT") for outcome in outcomes)
    return {
        "passed": bool(pages) and not (has_failed or taken or last > MOST_GROWTH * warm),
        "outcomes": outcomes,
        "preemptions": preemptions,
        "moves": moves,
        "pages_taken": taken,
        "warm_mib": warm // 2**20,
        "last_mib": last // 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--mix-seed", type=int, default=0)
    parser.add_argument("--pool-pages", default="128")
    parser.add_argument("--faults", action="store_true", help="kill and stop a replica's processes")
    parser.add_argument("--calm-seconds", type=float, default=45, help="between those faults")
    options, flags = parser.parse_known_args()
    replicas = "2" if options.faults else "1"
    flags = ["--num-gpu-blocks-override", options.pool_pages, "--min-replicas", replicas, *flags]
    faults = Faults(options.calm_seconds) if options.faults else None
    with serving(options.model, flags) as url:
        seconds = 60 * options.minutes
        result = asyncio.run(soak(url, seconds, options.clients, options.mix_seed, faults))
    print(json.dumps(result, indent=1))
    sys.exit(not result["passed"])


if __name__ == "__main__":
    main()

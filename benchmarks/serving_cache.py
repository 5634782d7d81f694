"""The cache hit rate on multi-turn chat: three replicas, and one with three times the pool.

    python -m benchmarks.serving_cache MODEL

Flags that aren't listed here go to `quire serve`.
"""

import argparse
import json
import random
import string
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.server import serving

REPLICAS = 3


def hit_rate(url: str, options: argparse.Namespace) -> dict[str, Any]:
    """Conversations share a system prompt, and take their turns in a shuffled order."""
    draw = random.Random(0)

    def words(count: int) -> str:
        return " ".join("".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(count))

    def ask(messages: list[dict[str, str]]) -> dict[str, Any]:
        body = {"messages": messages, "max_tokens": 8, "temperature": 0}
        request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode())
        with urllib.request.urlopen(request) as response:
            answer = json.load(response)
        messages.append(
            {"role": "assistant", "content": answer["choices"][0]["message"]["content"]}
        )
        return answer["usage"]

    system = {"role": "system", "content": words(20)}
    conversations = [[system] for _ in range(options.conversations)]
    usages: list[dict[str, Any]] = []
    with ThreadPoolExecutor(options.concurrency) as pool:
        for _ in range(options.turns):
            draw.shuffle(conversations)
            for messages in conversations:
                messages.append({"role": "user", "content": words(20)})
            usages += pool.map(ask, conversations)
    prompt = sum(usage["prompt_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return {"requests": len(usages), "prompt_tokens": prompt, "hit_rate": round(cached / prompt, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--conversations", type=int, default=48)
    parser.add_argument("--turns", type=int, default=6)
    parser.add_argument("--concurrency", type=int, default=12)
    parser.add_argument("--pages", type=int, default=1280, help="in each of the three pools")
    options, flags = parser.parse_known_args()
    setups = {
        "one replica": ["--standalone", "--num-gpu-blocks-override", REPLICAS * options.pages],
        "three replicas": ["--min-replicas", REPLICAS, "--num-gpu-blocks-override", options.pages],
    }
    for name, setup in setups.items():
        with serving(options.model, [*map(str, setup), *flags]) as url:
            print(json.dumps({"setup": name} | hit_rate(url, options)), flush=True)


if __name__ == "__main__":
    main()

"""What `prompt_lookup` gains on a copy-and-edit task, and costs on free writing. Real weights."""

import argparse
import json
import statistics
import time

from engine import LLM, SamplingParams

CODE = '''def summarise(orders):
    """Return the count, total and largest amount of the paid orders."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order["status"] != "paid":
            continue
        amount = order["price"] * order["quantity"]
        count += 1
        total += amount
        if largest is None or amount > largest:
            largest = amount
    return {"count": count, "total": round(total, 2), "largest": largest}
'''
TASKS = {
    "edit": f"Rename the function to `report` and repeat the code.\n```python\n{CODE}```",
    "write": "Explain why the sky is blue.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    params = SamplingParams(temperature=0, max_tokens=160)
    for lookup in (False, True):
        with LLM(model, prompt_lookup=lookup, max_num_seqs=16, max_model_len=2048) as llm:
            for task, text in TASKS.items():
                times = []
                for _ in range(6):
                    llm.reset_prefix_cache()
                    start = time.perf_counter()
                    (result,) = llm.chat(
                        [{"role": "user", "content": text}], params, use_tqdm=False
                    )
                    tokens = len(result.outputs[0].token_ids)
                    times.append(1000 * (time.perf_counter() - start) / tokens)
                figures = {"tokens": tokens, "ms_per_token": round(statistics.median(times[1:]), 3)}
                print(json.dumps({"task": task, "prompt_lookup": lookup} | figures), flush=True)


if __name__ == "__main__":
    main()

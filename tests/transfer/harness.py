"""An `AsyncLLM` that plain tests can call, and the scores by which they tell weights apart."""

import asyncio
import threading

from engine import AsyncLLM, SamplingParams
from tests.models.harness import random_tokens

PROMPT = random_tokens(40)
SMALL = {"num_gpu_blocks_override": 256, "max_num_seqs": 8}
SCORED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=2, prompt_logprobs=2)


def scores(llm):
    (result,) = llm.generate(PROMPT, SCORED, use_tqdm=False)
    return result.prompt_logprobs, result.outputs[0].logprobs


def from_one_buffer(tensors):
    """As a trainer does that gathers each weight from its shards."""
    buffer = next(iter(tensors.values())).new_empty(max(t.numel() for t in tensors.values()))
    for name, tensor in tensors.items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)


class LoopThread:
    def __init__(self, model, **settings):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self.llm = self.run(AsyncLLM(model, **SMALL | settings).__aenter__())
        self.controls = self.llm.blocking

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self.llm.close())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def start(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run(self, coroutine):
        return self.start(coroutine).result()

    def submit(self, prompt, params, request_id=None, seen=None):
        """A future of the last output. `seen` gets each."""
        seen = [] if seen is None else seen

        async def follow():
            async for output in self.llm.generate(prompt, params, request_id):
                seen.append(output)
            return seen[-1]

        return self.start(follow())

    def generate(self, prompt, params, use_tqdm=False):
        return [self.submit(prompt, params).result()]

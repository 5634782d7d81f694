"""A toy model whose every token and score is a hash of the whole context, and a driver on it.

A KV entry holds the context that it was computed from, and is read back through the page table of
its cache group. So an entry that is wrong, stale, unwritten or freed too soon is found at once.
A recurrent state holds its context too, in each of its pages, and wipes what was there.

A copy to or from the host tier takes a few steps, unless one waits for it. Until then it may be at
any point, so a step fails that writes one of its pages or reads one that it fills.
"""

import gc
import random
import re
import zlib
from collections import deque
from concurrent.futures import wait
from dataclasses import replace
from types import FunctionType, ModuleType, SimpleNamespace

import numpy as np
import tokenizers

from engine import EngineConfig, SamplingParams
from engine.driver.choice import Choice
from engine.driver.loop import Driver, DriverSetup
from engine.protocol.cache_layout import CacheLayout
from engine.protocol.commands import Bucket, Receipt, UpdateWeights
from engine.protocol.messages import DEFAULT_TENANT, SCORE, Request
from engine.protocol.spec import AttentionSpec, CacheSpec, LayerSpec, MambaSpec, ModelSpec
from engine.protocol.speculation import DraftSpec
from engine.protocol.steps import NO_PAGE, NO_STATE, Guidance, StepResult, WorkersLost
from engine.protocol.worker_setup import WorkerSetup
from engine.scheduling.sequence import Sequence

VOCAB, EOS = 12, 11
LETTERS = "abcdefghijk"


def next_token(context, long_rope, key):
    """Mostly a copy of what came three before, so that some drafts hold."""
    draw = zlib.crc32(repr((context, long_rope, key)).encode())
    return context[-3] if len(context) > 2 and draw % 4 else draw // 4 % VOCAB


def score(context, long_rope):
    return -(zlib.crc32(repr((context, long_rope)).encode()) % 1000)


def hidden_sum(contexts):
    return np.array([sum(score(context, False) for context in contexts)], np.float64)


def nearest(token, allowed):
    return token if allowed is None else min(allowed, key=lambda other: abs(other - token))


def spell(tokens):
    return "".join(LETTERS[token] for token in tokens if token != EOS)


class ToyCopies:
    def __init__(self, setup, cache):
        self.cache, self.size = cache, setup.config.block_size
        self.host_size = setup.host_blocks * len(setup.cache_layout.groups)
        self.host, self.queue, self.last_over = {}, deque(), 0
        self.draw, self.stalls = random.Random(0), 0
        self.pace = lambda: self.draw.choice([0, 0, 1, 3])  # Copies that end during a step.

    def follow(self, copies):
        for copy in copies.new:
            assert len(set(copy.pages)) == len(set(copy.host_pages)) == len(copy.pages) > 0
            assert 0 <= min(copy.host_pages) <= max(copy.host_pages) < self.host_size
            self.queue.append(copy)
        awaited = sum(copy.number <= copies.awaited for copy in self.queue)
        self.stalls += awaited > 0
        self.finish(awaited)
        self.cache.busy = {page for copy in self.queue for page in copy.pages}
        self.cache.filling = {p for copy in self.queue if not copy.to_host for p in copy.pages}

    def finish(self, count):
        for _ in range(min(count, len(self.queue))):
            self.last_over, to_host, pages, host_pages = self.queue.popleft()
            for page, host_page in zip(pages, host_pages, strict=True):
                for at in range(self.size):
                    if to_host:
                        self.host[host_page, at] = self.cache.data.get((page, at))
                    else:
                        self.cache.data[page, at] = self.host.get((host_page, at))


class ToyPool:
    def __init__(self):
        self.data, self.busy, self.filling = {}, set(), set()

    def __getitem__(self, cell):
        assert cell[0] not in self.filling
        return self.data[cell]

    def __setitem__(self, cell, entry):
        assert cell[0] not in self.busy
        self.data[cell] = entry


class ToyWorker:
    def __init__(self, setup, crash_at, poison):
        self.setup, self.crash_at, self.poison = setup, crash_at, poison
        self.is_closed = False
        self.blocks = setup.config.num_gpu_blocks_override
        self.slots = setup.config.max_num_seqs or 256
        self.max_samples = setup.with_settings(max_num_seqs=self.slots).max_samples
        self.windows = [group.cache.window for group in setup.cache_layout.groups]
        self.size = setup.config.block_size
        self.rows, self.cache, self.results = {}, ToyPool(), deque()
        self.copies = ToyCopies(setup, self.cache)
        self.updates, self.unsampled = [], None
        self.state_pages, self.states = setup.cache_layout.state_pages, {}

    def control(self, command):
        match command:
            case UpdateWeights(weights) | Bucket(weights):
                self.updates.append(weights)
                return Receipt(list(weights) if isinstance(weights, dict) else [])
        return Receipt([])

    def send(self, step):
        if isinstance(step, Guidance):
            return self.sample(step)
        assert step.counts.sum() <= self.setup.token_budget
        assert step.samples.sum() <= self.max_samples
        if step.copies:
            self.copies.follow(step.copies)
        self.write_slots(step)
        rows = [self.rows[slot] for slot in step.slots.tolist()]
        ends = (step.starts + step.counts).tolist()
        if self.setup.draft:
            self.report_drafts(step, rows, ends)
        for row, start, end in zip(rows, step.starts.tolist(), ends, strict=True):
            context = tuple(row.tokens[at] for at in range(end))
            for group in range(len(self.windows)):
                for at in range(start, end):
                    entry = context[: at + 1], row.entry.long_rope, group
                    self.cache[self.place(row, group, at)] = entry
        if self.state_pages:
            self.recur(step, rows, ends)
        for row, start, end in zip(rows, step.starts.tolist(), ends, strict=True):
            self.attend(row, start, end)
        prompt_scores = [
            self.table([self.scored(rows[each.row], each.start + 1 + n) for n in range(each.count)])
            for each in step.scorings
        ]
        self.pooled = []
        for each in step.poolings:
            assert step.starts[each.row] <= each.start < each.start + each.count <= ends[each.row]
            lengths = range(each.start + 1, each.start + each.count + 1)
            self.pooled.append(hidden_sum(self.context(rows[each.row], n) for n in lengths))
        self.unsampled = step, rows, ends, prompt_scores
        if self.poison([self.context(row, end) for row, end in zip(rows, ends, strict=True)]):
            self.results.append(None)
        if not step.guided.any():
            self.sample(None)

    def write_slots(self, step):
        for entry in step.admissions:
            tokens = dict(enumerate(entry.tokens.tolist()))
            pages = [dict(enumerate(own)) for own in entry.pages]
            self.rows[entry.slot] = SimpleNamespace(tokens=tokens, pages=pages, entry=entry)
        # The device makes all of a step's writes at once.
        admitted = {entry.slot for entry in step.admissions}
        assert admitted.isdisjoint(change.slot for change in step.new_pages)
        assert len({change[:3] for change in step.new_pages}) == len(step.new_pages)
        for slot, group, place, page in step.new_pages:
            self.rows[slot].pages[group][place] = page
        for slot, position, token in step.new_tokens:
            self.rows[slot].tokens[position] = token

    def recur(self, step, rows, ends):
        """Rows run side by side, so none may write what another reads or writes."""
        moves = step.states
        self.states |= moves.new_states

        def entry(row, length):
            context = tuple(rows[row].tokens[at] for at in range(length))
            return context, rows[row].entry.long_rope, "state"

        def cells(state):
            assert len(self.states[state]) == self.state_pages
            return [(page, at) for page in self.states[state] for at in range(self.size)]

        readers = {}
        for row, (source, start) in enumerate(zip(moves.sources, step.starts, strict=True)):
            assert (source == NO_STATE) == (start == 0)
            for cell in cells(source) if start else []:
                assert self.cache[cell] == entry(row, start)
                readers.setdefault(cell, set()).add(row)
        kept = np.array(ends) - np.maximum(step.samples - 1, 0)
        assert all(step.starts[row] < length <= kept[row] for row, length, _ in moves.snapshots)
        assert moves.snapshots == sorted(moves.snapshots)
        saves = [*moves.snapshots, *zip(range(len(rows)), kept, moves.targets, strict=True)]
        written = [(cell, row, length) for row, length, state in saves for cell in cells(state)]
        assert len({cell for cell, _, _ in written}) == len(written)
        for cell, row, length in written:
            assert readers.get(cell, {row}) == {row}
            self.cache[cell] = entry(row, length)

    def attend(self, row, start, end):
        context = tuple(row.tokens[at] for at in range(end))
        for group, window in enumerate(self.windows):
            first = max(start + 1 - (window or end), 0)
            for at in range(first, end):
                expected = context[: at + 1], row.entry.long_rope, group
                assert self.cache[self.place(row, group, at)] == expected
            assert {row.pages[group][place] for place in range(first // self.size)} <= {NO_PAGE}

    def sample(self, guidance):
        (step, rows, ends, prompt_scores), self.unsampled = self.unsampled, None
        mask_rows = iter(guidance.mask_rows.tolist() if guidance else ())
        samples = []
        for row, end, count, guided in zip(rows, ends, step.samples, step.guided, strict=True):
            for at in range(end - count + 1, end + 1):
                allowed = None
                if guided and (mask_row := next(mask_rows)) >= 0:
                    mask = int(guidance.masks[mask_row, 0])
                    allowed = [token for token in range(VOCAB) if mask >> token & 1]
                token = next_token(self.context(row, at), row.entry.long_rope, row.entry.key)
                row.tokens[at] = nearest(token, allowed)
                samples.append(self.scored(row, at))
        if step.copies:
            self.copies.finish(self.copies.pace())
        copied = self.copies.last_over
        result = StepResult(self.table(samples), prompt_scores, self.pooled, copied=copied)
        if step.drafting:
            self.draft(step, rows, ends)
        self.results.append(result)

    def report_drafts(self, step, rows, ends):
        self.drafts = {
            row: np.array([rows[row].tokens[at] for at in range(ends[row] - count + 1, ends[row])])
            for row, count in enumerate(step.samples.tolist())
            if count > 1
        }
        if self.drafts:
            drafts = {row: draft.copy() for row, draft in self.drafts.items()}
            self.results.append(StepResult(self.table([]), [], drafts=drafts))

    def draft(self, step, rows, ends):
        """Mostly right. It spoils the entries where a drafter writes, which no step may rely on."""
        for number in step.drafting.rows.tolist():
            row, last = rows[number], int(ends[number] - step.samples[number] + 1)
            for guess in self.drafts.get(number, []):
                if guess != row.tokens[last]:
                    break
                last += 1
            context = [*self.context(row, last), row.tokens[last]]
            for at in range(last, last + step.drafting.length):
                for group in range(len(self.windows)):
                    self.cache[self.place(row, group, at)] = None
                token = next_token(context, row.entry.long_rope, row.entry.key)
                context.append(token if zlib.crc32(repr(context).encode()) % 5 else 0)
                row.tokens[at + 1] = context[-1]

    def place(self, row, group, at):
        page = row.pages[group][at // self.size]
        assert 0 <= page < self.blocks * len(self.windows)
        return page, at % self.size

    def context(self, row, length):
        return list(self.cache[self.place(row, 0, length - 1)][0])

    def scored(self, row, at):
        token = row.tokens[at]
        return token, score([*self.context(row, at), token], row.entry.long_rope), 1

    def table(self, entries):
        return np.array(entries, SCORE).reshape(-1, 1)

    def collect(self):
        if self.crash_at() or self.results[0] is None:
            raise WorkersLost("a test's crash")
        return self.results.popleft()

    def check(self):
        pass

    def close(self):
        self.is_closed = True


def tokenizer_json():
    """A token for each letter."""
    vocabulary = {letter: token for token, letter in enumerate(LETTERS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer.to_str()


def recurrence(pages, windows):
    """One whose state takes that many pages. Each layer's part of a page is two rows."""
    depth = CacheLayout.of([CacheSpec(window, 1, 1) for window in windows], page_size=1).depth
    sizes = {"heads": 1, "key_heads": 1, "key_dim": 128, "value_dim": 2 * depth * pages}
    return MambaSpec(**sizes, taps=1, name="mixer")


def drafting(length):
    """A `speculative_config` whose drafts don't depend on the clock."""
    schedule = [[1, 2, length], [3, 3, 0], [4, 999, (length + 1) // 2]]
    return {
        "method": "mtp",
        "num_speculative_tokens": length,
        "num_speculative_tokens_per_batch_size": schedule,
    }


def start(
    budget=16,
    after=None,
    crash_at=lambda: False,
    *,
    poison=lambda contexts: False,
    worker=ToyWorker,
    windows=(None,),
    state_pages=0,
    has_text=False,
    max_length=64,
    host_blocks=0,
    **settings,
):
    """`after` is LongRoPE's limit, and `windows` has an entry for each layer.

    `poison` is given the context of each row of a step, and says whether that step crashes.
    """
    config = EngineConfig(
        model="toy", **{"num_gpu_blocks_override": 64, "block_size": 4} | settings
    )
    rope = after and SimpleNamespace(kind="longrope", original_max_positions=after)
    mixers = [
        AttentionSpec(heads=1, kv_heads=1, head_dim=1, scale=1, rope=rope, window=window)
        for window in windows
    ]
    if state_pages:
        mixers.append(recurrence(state_pages, windows))
    spec = ModelSpec(
        vocab_size=VOCAB, hidden_size=1, max_positions=max_length, norm_eps=1, tied_head=True,
        layers=tuple(LayerSpec(mixer=mixer, mlp=None) for mixer in mixers),
    )  # fmt: skip
    setup = WorkerSetup(
        config=config, spec=spec, device="cpu", dtype="float32", max_model_len=max_length,
        token_budget=budget, sampled_vocab=VOCAB,
    )  # fmt: skip
    if config.speculative_config:
        draft = DraftSpec(spec=replace(spec, layers=()), head=None, model="toy", revision=None)
        setup = replace(setup, draft=draft)
    if host_blocks:
        block_gib = setup.cache_layout.block_elements * 4 / 2**30
        setup = setup.with_settings(kv_offloading_size=host_blocks * block_gib)
    text = tokenizer_json() if has_text else None
    return Driver(DriverSetup(setup, text, frozenset([EOS])), lambda s: worker(s, crash_at, poison))


def request(
    name, prompt, max_tokens, *, stream=False, priority=0, salt=None, pattern=None,
    tenant=DEFAULT_TENANT, call=None, **params,
):  # fmt: skip
    """`pattern` is a regex of letters and classes of them, with no repeats."""
    params = SamplingParams(max_tokens=max_tokens, **params)
    return Request(
        id=str(name), prompt=prompt, params=params, max_tokens=max_tokens, seed=1, stream=stream,
        stop_ids=frozenset(() if params.ignore_eos else [EOS]), priority=priority, cache_salt=salt,
        grammar=pattern and f"start: /{pattern}/", tenant=tenant, call=call,
    )  # fmt: skip


def add(driver, request):
    """Waits for its grammar, so that a seed fixes the turn in which it starts."""
    driver.add(request)
    wait([future for _, future in driver._cursors._jobs.values()])


def drain(driver):
    deltas = []
    for _ in range(20000):
        if not driver.busy:
            return deltas
        deltas += driver.turn()
    raise AssertionError("the driver never finished")


def turns_until(driver, name):
    for turn in range(1, 1000):
        if any(delta.request_id == name for delta in driver.turn()):
            return turn
    raise AssertionError(f"{name} was never answered")


def allowed_tokens(request):
    """For each position of a constrained output, by Python's own regexes."""
    classes = re.findall(r"\[.*?\]|\w", request.grammar.split("/")[1])
    return [[LETTERS.index(letter) for letter in re.findall(each, LETTERS)] for each in classes]


def check_choice(request, choice, deltas, after):
    key, tokens, scores = Sequence(request, choice, None, None, None).key, list(request.prompt), []
    allowed = allowed_tokens(request) if request.grammar else [None] * (request.max_tokens + 1)
    reason = "length"
    while len(scores) < request.max_tokens and reason == "length":
        long_rope = len(tokens) > after
        tokens.append(nearest(next_token(tokens, long_rope, key), allowed[len(scores)]))
        scores.append(score(tokens, long_rope))
        if tokens[-1] in request.stop_ids or len(scores) == len(allowed):
            reason = "stop"
    assert [token for delta in deltas for token in delta.token_ids] == tokens[len(request.prompt) :]
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [reason]
    if request.params.logprobs is not None:
        assert [x for delta in deltas for x in delta.scores.table["logprob"][:, 0]] == scores
    if request.pooling:
        lengths = range(request.pooling.start + 1, len(request.prompt) + 1)
        assert deltas[0].pooled == hidden_sum(request.prompt[:n] for n in lengths).tobytes()
    prompt_scores = [delta.prompt_scores for delta in deltas if delta.prompt_scores]
    assert len(prompt_scores) == (request.params.prompt_logprobs is not None and choice == 0)
    for sent in prompt_scores:
        prompt = request.prompt
        expected = [score(prompt[:end], len(prompt) > after) for end in range(2, len(prompt) + 1)]
        assert sent.table["logprob"][:, 0].tolist() == expected


def held_by(driver):
    """What an idle driver keeps alive: any part of a request, and every whole table of scores."""
    seen, stack = {}, [driver]
    while stack:
        item = stack.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType | ToyWorker):
            continue
        seen[id(item)] = item
        stack += [item.base] if isinstance(item, np.ndarray) else gc.get_referents(item)
    arrays = [item for item in seen.values() if isinstance(item, np.ndarray)]
    return (
        [item for item in seen.values() if isinstance(item, Request | Sequence | Choice)],
        [array for array in arrays if array.dtype == SCORE and array.base is None],
    )

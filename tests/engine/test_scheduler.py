"""The runner and the scheduler on a pretend device, whose pages hold a hash of the tokens up to each slot."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jspec
from jspec.core.sequences import Emitted, Sequences
from jspec.decode import Round
from jspec.engine.layout import Layout, PoolSize
from jspec.engine.policy import Fixed
from jspec.engine.requests import Request
from jspec.engine.runner import Runner

SHAPE, END = jspec.TreeShape(2, 1, 3), 0
SMALL = Layout(
    shards=1, batch_size=4, sizes=(1, 4), lanes=4, chunk=8, chunk_invariant=True, page=4, scratch=3, max_length=96,
    pools=(PoolSize(100, 25),), snapshots=8,
)  # fmt: skip
LARGE = replace(SMALL, batch_size=8, sizes=(8,), chunk=64, page=64, max_length=2048, pools=(PoolSize(200, 33),))


def digests(tokens):
    return list(itertools.accumulate(tokens, lambda digest, token: hash((digest, token)), initial=1))[1:]


def reply_alone(request):
    text = list(request.prompt_ids)
    while len(text) < len(request.prompt_ids) + request.limit and (text == request.prompt_ids or text[-1] != END):
        text.append(hash((digests(text)[-1], request.id)) % 23)
    return text[len(request.prompt_ids) :]


class PretendBatch:
    """Like a draft model, it also caches the token after those that it has read. It checks each slot in view."""

    state = None

    def __init__(self, decoder, layout, shapes, rounds_per_call):
        self.layout, self.lanes = layout, [None] * (layout.shards * layout.lanes)
        self.pools = [np.zeros((layout.shards, size.pages + 1, layout.page), int) for size in layout.pools]
        self.clear()

    def clear(self):
        self.rows = [None] * (self.layout.shards * self.layout.sizes[0])

    def free(self):
        pass

    def blank_row(self, sample):
        return SimpleNamespace(read=0)

    def begin(self, lane, start, sequences, verifier_state):
        text, limit = sequences.tokens[0, : sequences.length[0]].tolist(), int(sequences.limit[0])
        new = sequences.length[0] == sequences.prompt_length[0]
        self.lanes[lane] = SimpleNamespace(read=start.read, text=text, limit=limit, new=new, id=sequences.id)

    def copy_lane(self, lane):
        return SimpleNamespace(**vars(self.lanes[lane]))

    def copy_row(self, row, tables):
        return SimpleNamespace(**vars(self.rows[row]))

    def put_row(self, row, state):
        self.rows[row] = state

    def resize(self, order):
        self.rows = [self.rows[row] for row in order]

    def copy_pages(self, lane, copies):
        for pool, (source, destination) in zip(self.pools, copies, strict=True):
            pool[lane // self.layout.lanes, destination] = pool[lane // self.layout.lanes, source]

    def advance(self, row, place, tables, read, draws):
        """Returns the tokens that it drew."""
        before, drawn = row.read, []
        while len(drawn) < draws and len(row.text) < row.limit:
            drawn.append(hash((digests(row.text)[-1], row.id)) % 23)
            row.text = [*row.text, drawn[-1]]
            row.limit = len(row.text) if drawn[-1] == END else row.limit
        row.read += len(drawn) if read is None else read
        right = np.array(digests(row.text))
        for pool, size, table in zip(self.pools, self.layout.pools, tables, strict=True):
            pages, entries, page = pool[place * self.layout.shards // len(table)], table[place], self.layout.page
            old = np.arange(max(before - size.window, 0) if size.window else 0, before + bool(before))
            assert (pages[entries[old // page], old % page] == right[old]).all()
            scratch = np.arange(before + 1, before + 1 + self.layout.scratch)
            assert read is not None or entries[scratch // page].all()
            pages[entries[scratch // page], scratch % page] = -1
            new = np.arange(before, row.read + 1)
            assert entries[new // page].all()
            pages[entries[new // page], new % page] = right[new]
        return drawn

    def prefill(self, counts, tables):
        assert np.reshape(counts, (self.layout.shards, -1)).sum(axis=1).max() <= self.layout.chunk
        drawn = [[] for _ in counts]
        for lane, (row, count) in enumerate(zip(self.lanes, counts, strict=True)):
            if count:
                assert row.read % self.layout.grain == 0
                drawn[lane] = self.advance(row, lane, tables, count, row.new and row.read + count == len(row.text))
        return emitted(drawn)

    def run(self, occupied, tables, rounds, shape):
        def one(place, row):
            return self.advance(row, place, tables, None, 1 + len(row.text) % 3) if occupied[place] else []

        log = [emitted(list(itertools.starmap(one, enumerate(self.rows)))) for _ in range(rounds)]
        stacked = jax.tree.map(lambda *parts: np.stack(parts), *log)
        return Round(jspec.Tree(*[stacked.tokens] * 4), None, stacked), None


def emitted(drawn):
    tokens = np.array([[*row, 0, 0, 0][:3] for row in drawn])
    return Emitted(tokens, np.array([len(row) for row in drawn]), tokens * 0.0, tokens * 0.0)


@pytest.fixture(autouse=True)
def pretend_device(monkeypatch):
    def sequences(*arguments):
        return SimpleNamespace(**vars(Sequences.of(*arguments)), id=int(arguments[3]))

    monkeypatch.setattr("jspec.engine.runner.Batch", PretendBatch)
    monkeypatch.setattr("jspec.engine.runner.Sequences", SimpleNamespace(of=sequences))


def runner_for(layout, shared_prefix=(), **config):
    config = jspec.EngineConfig(rounds_per_call=2, **config)
    return Runner(None, config, Fixed(SHAPE), layout, None, shared_prefix)


def submit(runner, prompt, limit=4, id=0):
    request = Request(id, 0, prompt, jspec.Settings(max_new_tokens=limit, end_tokens=(END,)), limit, None)
    runner.scheduler.check_fits("It", len(prompt), limit)
    runner.scheduler.waiting.append(request)
    return request


def finish(runner):
    for _ in range(2000):
        if not runner.scheduler.busy:
            return
        runner.advance()
    raise AssertionError("The scheduler is stuck.")


def text(count, seed=0):
    return random.Random(seed).choices(range(1, 23), k=count)


@pytest.mark.parametrize("seed", range(24))
def test_every_request_reads_its_own_tokens_in_a_tight_pool_and_every_page_comes_back(seed):
    rng = random.Random(seed)
    window = (PoolSize(rng.choice([8, 14]), 8, 9),) if seed % 2 else ()
    layout = replace(SMALL, pools=(PoolSize(rng.choice([25, 34]), 25), *window), chunk_invariant=seed % 3 > 0)
    layout = replace(layout, shards=2, batch_size=7, lanes=2) if seed % 4 < 2 else layout
    runner, requests = runner_for(layout, overlap=seed % 5 > 0), []
    for _ in range(150):
        if rng.random() < 0.3:
            earlier = rng.choice(requests).prompt_ids if requests else []
            earlier = rng.choice([one.prompt_ids + one.token_ids for one in requests[-9:]] + [earlier, earlier[:20]])
            prompt = (earlier[:50] + text(rng.choice([0, 1, 9, 16]), rng.random())) or [1]
            requests.append(submit(runner, prompt, rng.randint(1, 30), len(requests)))
        elif rng.random() < 0.05 and requests:
            runner.cancel(rng.choice(requests[-5:]))
        else:
            rng.choices([runner.advance, runner.flush, runner.start_afresh], [100, 1, 1])[0]()
    finish(runner)
    for request in requests:
        cut = len(request.token_ids) if request.finish_reason == "cancelled" else None
        assert request.token_ids == reply_alone(request)[:cut]
    for shard in runner.scheduler.shards:
        assert len(shard.snapshots) <= layout.snapshots
        for index, pool in enumerate(shard.pools):
            held = np.concatenate([[0], *(snapshot.tables[index] for snapshot in shard.snapshots)]).astype(int)
            assert not pool.requests[1:].any()
            assert (pool.snapshots == np.bincount(held, minlength=len(pool.snapshots)))[1:].all()
    assert runner.stats.prefix_hits and runner.stats.pages_in_use == 0


@pytest.mark.parametrize(
    ("invariant", "length", "read", "passes"), [(True, 1000, 1007, 18), (True, 965, 972, 18), (False, 1000, 1280, 23)]
)
def test_samples_that_are_submitted_together_share_one_reading_and_its_pages(invariant, length, read, passes):
    runner = runner_for(replace(LARGE, chunk_invariant=invariant))
    requests = [submit(runner, text(length), id=index) for index in range(8)]
    finish(runner)
    assert [request.token_ids for request in requests] == list(map(reply_alone, requests))
    assert runner.stats.prefill_passes <= passes and runner.stats.prefix_hits == 7  # One prompt takes 16.
    assert runner.stats.read_tokens == read and runner.stats.peak_pages <= 16 + 7 * 2


def test_short_prompts_are_packed_into_one_pass():
    runner = runner_for(LARGE)
    for index in range(8):
        submit(runner, text(16, seed=index))
    finish(runner)
    assert runner.stats.prefill_passes == 2


def shared_by(runner, prompt, limit=4):
    before, request = runner.stats.shared_tokens, submit(runner, prompt, limit)
    finish(runner)
    return runner.stats.shared_tokens - before, request


def test_a_system_prompt_is_found_once_two_prompts_part_unless_it_was_declared():
    system = text(100)
    prompts = [[*system, index, *text(150, index)] for index in (1, 2, 3)]
    found, declared = runner_for(LARGE), runner_for(LARGE, shared_prefix=system)
    assert [shared_by(found, prompt)[0] for prompt in prompts] == [0, 0, 99]
    assert [shared_by(declared, prompt)[0] for prompt in prompts] == [0, 99, 99]


@pytest.mark.parametrize(("invariant", "kept", "expected"), [(True, 4, 203), (True, 0, 192), (False, 4, 192)])
def test_a_conversation_goes_on_from_its_reply_or_from_near_its_prompts_end(invariant, kept, expected):
    runner = runner_for(replace(LARGE, chunk_invariant=invariant))
    _, first = shared_by(runner, text(200))
    assert len(first.token_ids) == 4
    assert shared_by(runner, first.prompt_ids + first.token_ids[:kept] + text(30, 1))[0] == expected


def test_a_lone_prompt_is_never_cut_for_a_snapshot():
    runner = runner_for(LARGE)
    shared_by(runner, text(128))
    assert runner.stats.prefill_passes == 2


def test_snapshots_are_evicted_before_anyone_is_set_back():
    runner = runner_for(replace(SMALL, pools=(PoolSize(26, 25),)))
    shared_by(runner, text(80))
    assert runner.stats.pages_cached > 20
    for index in (1, 2):
        submit(runner, text(20, index), 24)
    finish(runner)
    assert runner.stats.set_backs == 0 and runner.stats.peak_pages > 10


def test_pages_that_have_left_the_window_are_used_again():
    runner = runner_for(replace(SMALL, pools=(PoolSize(25, 25), PoolSize(8, 8, 9))))
    _, request = shared_by(runner, text(80), 16)
    assert request.token_ids == reply_alone(request) and runner.stats.set_backs == 0

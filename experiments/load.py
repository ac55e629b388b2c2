"""Throughput and latency under load, for plain, fixed-tree and adaptive decoding.

Each concurrency is held by submitting a request whenever one ends. The rollout batch arrives all at once and has a
long tail. The contenders take turns, so that a noisy machine slows all of them alike.
"""

import itertools
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

import jspec
from jspec.decode import run_rounds
from jspec.evaluation import plots
from jspec.evaluation.tables import Table
from jspec.storage.files import write_text

MAX_LENGTH, LONGEST, ROLLOUT_ROWS = 512, 256, 16


@dataclass(frozen=True)
class Options:
    target: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    draft: str | None = None
    """The head. The default is the one that ships for the target."""
    concurrency: tuple[int, ...] = (1, 4, 16, 32)
    seconds: float = 40
    """How long each method is measured at each concurrency."""
    rollouts: int = 48
    out: Path = Path("runs/load")


def methods(target, draft):
    def eagle(**tree):
        return jspec.build_decoder(target, "eagle", drafter_options={"draft": draft}, **tree)

    return {
        "plain": (jspec.build_decoder(target), {}),
        "4 nodes": (eagle(depth=3, width=2, nodes=4), {}),
        "8 nodes": (eagle(nodes=8), {}),
        "adaptive": (eagle(nodes=8), {"adaptive": True}),
    }


def warm_engine(decoder, batch_size, **config):
    # Without overlap, no engine's work runs on into the next one's turn. The prompts come round again, and a hit would
    # favour whichever method had got furthest.
    config = jspec.EngineConfig(batch_size, max_length=MAX_LENGTH, overlap=False, share_prefixes=False, **config)
    engine = jspec.Engine(decoder, config)
    engine.warm_up()
    return engine


def hold(engines, concurrency, prompts, seconds):
    """Each engine's calls, in `seconds` of decoding."""
    supply = {name: itertools.cycle(prompts) for name in engines}
    running, spent = {name: [] for name in engines}, dict.fromkeys(engines, 0.0)
    while (name := min(spent, key=spent.get)) and spent[name] < seconds:
        engine, requests = engines[name], running[name]
        requests[:] = [request for request in requests if not request.done]
        requests += [engine.submit(next(supply[name])) for _ in range(concurrency - len(requests))]
        engine.step()
        spent[name] = engine.stats.decode_seconds
    return {name: list(engine.stats.calls) for name, engine in engines.items()}


def throughput(calls):
    return sum(call.tokens for call in calls) / sum(call.seconds for call in calls)


def settled_throughput(calls):
    """Without the first quarter of the time, in which the bandit makes its first trials."""
    spent = np.cumsum([call.seconds for call in calls])
    return throughput(calls[np.searchsorted(spent, spent[-1] / 4) :])


def latency(calls):
    return statistics.median(call.seconds * call.running / call.tokens for call in calls)


def against_load(title, measure, loads, held):
    rows = [[name, *(measure(found[name]) for found in held)] for name in held[0]]
    shares = [column[-1] / max(column[:-1]) for column in list(zip(*rows, strict=True))[1:]]
    header = ["method", *(f"concurrency {load}" for load in loads)]
    return Table(title, header, [*rows, ["adaptive over the best of the others", *shares]])


def rollout(engine, prompts, lengths, group):
    """Submit the prompts `group` at a time, and yield the tokens so far after each step."""
    requests = []
    for start in range(0, len(prompts), group):
        for prompt, length in zip(prompts[start : start + group], lengths[start : start + group], strict=True):
            requests.append(engine.submit(prompt, jspec.Settings(max_new_tokens=length, end_tokens=())))
        while engine.busy:
            engine.step()
            yield sum(len(request.token_ids) for request in requests)


def fixed_batches(decoder, prompts, lengths, size):
    """The same without the engine: each batch keeps all its rows until the longest is done."""
    prompts, done = [decoder.target.tokenizer.encode_chat(prompt) for prompt in prompts], 0
    for at in range(0, len(prompts), size):
        state = jspec.start(decoder, prompts[at : at + size], jspec.Settings(end_tokens=()), MAX_LENGTH)
        limit = state.sequences.prompt_length + np.array(lengths[at : at + size], np.int32)
        state = jspec.prefill(decoder, state.replace(sequences=state.sequences.replace(limit=limit)))
        while state.sequences.active.any():
            state, _ = run_rounds(decoder, state, 32, 32)
            yield done + int((state.sequences.length - state.sequences.prompt_length).sum())
        done += sum(lengths[at : at + size])


def race(runs):
    """Each run's tokens per second, with prefill. The turn always goes to the one that is furthest behind."""
    tokens, spent, left = dict.fromkeys(runs, 0), dict.fromkeys(runs, 0.0), list(runs)
    while left:
        name, started = min(left, key=tokens.get), time.perf_counter()
        try:
            tokens[name] = next(runs[name])
        except StopIteration:
            left.remove(name)
        spent[name] += time.perf_counter() - started
    return [[name, tokens[name] / spent[name]] for name in runs]


def rollout_batch(contenders, prompts, count):
    lengths = np.clip(np.random.default_rng(0).lognormal(3.5, 0.9, count), 4, LONGEST).astype(int).tolist()
    prompts, (plain, _) = list(itertools.islice(itertools.cycle(prompts), count)), contenders["plain"]
    list(fixed_batches(plain, prompts, [2] * count, ROLLOUT_ROWS))  # Compiles.
    runs = {
        "plain, fixed batches": fixed_batches(plain, prompts, lengths, ROLLOUT_ROWS),
        "plain, batches that shrink": rollout(warm_engine(plain, ROLLOUT_ROWS), prompts, lengths, ROLLOUT_ROWS),
    }
    for name, (decoder, more) in contenders.items():
        runs[name] = rollout(warm_engine(decoder, ROLLOUT_ROWS, **more), prompts, lengths, count)
    return Table(f"A rollout batch with a long tail, {ROLLOUT_ROWS} at a time", ["method", "tokens/s"], race(runs))


def main(options):
    contenders = methods(jspec.load_target(options.target), options.draft)
    prompts, loads = [prompt.turns[0] for prompt in jspec.load_prompts("builtin")], options.concurrency
    held = [
        hold(
            {name: warm_engine(decoder, load, **more) for name, (decoder, more) in contenders.items()},
            load,
            prompts,
            options.seconds,
        )
        for load in loads
    ]
    tables = [
        against_load("Decoding tokens per second", throughput, loads, held),
        against_load("The same, after the first quarter of the time", settled_throughput, loads, held),
        rollout_batch(contenders, prompts, options.rollouts),
    ]
    write_text(options.out / "load.md", "\n".join(f"{table.title}\n\n{table.markdown()}" for table in tables))
    for table in tables:
        table.print()

    fixed = [name for name in contenders if name.endswith("nodes")]
    losing = [
        load
        for load, found in zip(loads, held, strict=True)
        if max(throughput(found[name]) for name in fixed) < throughput(found["plain"])
    ]
    with plots.panels(2) as (figure, all_axes):
        measures = {"tokens per second": throughput, "seconds per token": latency}
        for axes, (label, measure) in zip(all_axes, measures.items(), strict=True):
            for name in contenders:
                axes.plot(loads, [measure(found[name]) for found in held], marker="o", markersize=4, label=name)
            axes.set(xlabel="concurrency", ylabel=label)
            axes.legend(fontsize=8)
            if losing:
                axes.axvline(losing[0], color="grey", linestyle=":")
                axes.set_title(f"Speculation stops paying at {losing[0]}", fontsize=9)
    plots.save(figure, options.out / "load.png")


if __name__ == "__main__":
    main(tyro.cli(Options))

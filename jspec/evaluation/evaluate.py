"""Measure a decoder on a set of prompts, live or by replay."""

import contextlib
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from jspec.build import plain
from jspec.common.console import progress, say, warn
from jspec.common.errors import require
from jspec.common.versions import version_of
from jspec.core.node_budget import check_room_for_roots
from jspec.core.protocols import claims_lossless
from jspec.core.settings import Settings
from jspec.core.tree import PLAIN
from jspec.data.encoding import encode
from jspec.data.prompt import Prompt, for_each_sample, sample_count
from jspec.data.prompts import PromptSource, benchmark_of, load_prompts
from jspec.data.sample import prompt_digest
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.requests import Sample
from jspec.evaluation import timing
from jspec.evaluation.conversations import (
    Stopwatch,
    all_keys,
    check_prompts,
    converse,
    key_of,
    longest_turns,
    naming_columns,
)
from jspec.evaluation.diagnose import diagnosed
from jspec.evaluation.idle_options import warn_of_copies, warn_of_idle_options
from jspec.evaluation.measures import Diagnose, Measures, with_likelihood, with_plain_twin, with_scores
from jspec.evaluation.outside_replies import source_for_replay
from jspec.evaluation.recordings import import_checksums, open_recording
from jspec.evaluation.replay import check_replayable, replaying
from jspec.evaluation.results import RUN_FILE, SUMMARY_FILE, Results, write_results
from jspec.evaluation.scorers import Scorer
from jspec.evaluation.speed import ratios, repeated, speed_of
from jspec.hidden_states.config import HiddenStatesConfig
from jspec.hidden_states.outside import OutsideSource
from jspec.identity import describe, for_settings, head_window
from jspec.models.checkpoint import loaded
from jspec.storage.files import PathLike, append_line, locked, read_json, resume_lines
from jspec.storage.identity import by_content, claim, differences, digest, options_of, without
from jspec.storage.migrations.results import FORMAT

PROGRESS_FILE = "progress.jsonl"
REPLAY_BATCH = 16
_PACKAGES = ("jspec", "jax", "jaxlib", "flax", "transformers", "tokenizers")


def evaluate(
    decoder: Decoder,
    prompts: PromptSource,
    settings: Settings | None = None,
    config: EngineConfig | None = None,
    *,
    replay: bool = False,
    recordings: PathLike | None = None,
    baseline: bool | Results = False,
    trace: int = 0,
    out: PathLike | None = None,
    options: Mapping[str, Any] | None = None,
    repeats: int = 1,
    scorer: str | Scorer | None = None,
    likelihood: bool = False,
    diagnose: Diagnose = "causes",
    hidden_states: HiddenStatesConfig | str | None = None,
    samples: int | None = None,
) -> Results:
    """Decode every turn of every prompt, and measure acceptance and speed.

    Args:
        decoder: The method.
        prompts: Whatever `load_prompts` takes.
        settings: Sampling and stopping.
        config: How to batch.
        replay: Record the target once, and compute the rounds from that. It gives no speed.
        recordings: The folder for recordings. The default is in the user's cache.
        baseline: Also run plain decoding, or take these results of it, for the speed-up and the share of equal
            outputs.
        trace: Keep every round's tree for this many samples.
        out: A folder to save the results in. A run that was cut short goes on from there.
        options: Anything to note in the manifest.
        repeats: Time the run this many times, in turns with plain decoding, for an interval around its speed.
        scorer: "exact", "number", or a function that gives a number. It takes the last turn's text, without any
            reasoning, and the prompt's `answer`.
        likelihood: Also measure the target's log-likelihood of each output. A lossy verifier's is always measured.
        diagnose: "causes" notes why each replayed or traced round ended, for `Diagnosis`. "all" needs `replay`, and
            also drafts at every position, for ceilings and smaller budgets. "off" saves the time.
        hidden_states: For a greedy `replay`, take the target's replies and states from a folder, a vLLM server or
            "transformers", and run none of its layers here.
        samples: How many to draw for each prompt, each with its own random numbers. Intervals take them as one unit.

    Returns:
        The samples and their metrics.
    """
    prompts, settings, config = load_prompts(prompts), settings or Settings(), config or EngineConfig()
    decoder = for_settings(decoder, settings)
    require(trace >= 0, f"trace must be 0 or more, not {trace}.")
    require(replay or recordings is None, "recordings is only used with replay.")
    require(not (replay and baseline), "A replay has no speed, so it takes no baseline.")
    measures = Measures(repeats, scorer, likelihood, diagnose)  # type: ignore[arg-type]
    outside, decoder = source_for_replay(hidden_states, decoder, settings, replay)
    if replay:
        import_checksums(decoder.target, recordings)
    else:
        decoder = loaded(decoder)
    asked = config
    config, described = plan_run(
        decoder, prompts, settings, asked, replay, trace, bool(baseline), measures, outside, samples
    )
    wanted = for_each_sample(prompts, samples)
    warn_of_idle_options(decoder, settings, asked, wanted)
    warn_of_copies(settings, samples)
    notes = {"versions": versions(), "options": options, "in_training_corpus": _trained_on(decoder, prompts)}
    manifest = without(described, "baseline") | notes

    with contextlib.ExitStack() as stack:
        folder = None if out is None else Path(out)
        if folder is not None:
            stack.enter_context(locked(folder))
            if claim_run(folder, described):
                say(f"{folder} is already finished.")
                return Results.load(folder)
        if replay:
            recording = stack.enter_context(open_recording(decoder, wanted, settings, config, recordings, outside))
            manifest |= {"recorded_on": recording.device}
        lengths = [longest_turns(decoder.target, prompt, settings)[-1] for prompt in wanted]
        engine = Engine(replaying(decoder, recording.lookup) if replay else decoder, config, lengths=lengths)
        engine.warm_up()
        results = _run(engine, wanted, settings, trace, folder and folder / PROGRESS_FILE, manifest)
        engine.release_memory()
        results = _with_quality(replace(results, speed={}) if replay else results, decoder, prompts, config, measures)
        if baseline is True and decoder.shape == PLAIN:
            baseline = results
        elif baseline is True:
            baseline = evaluate(plain(decoder), prompts, settings, plain_config(config), samples=samples)
        if baseline:
            results = beside_plain(results, _with_quality(baseline, decoder, prompts, config, measures))
            if decoder.shape != PLAIN:
                stages = timing.stage_seconds(decoder, results)
                results = replace(results, speed=results.speed | {"stage_seconds": stages})
        if repeats > 1:
            has_rival = baseline and decoder.shape != PLAIN
            rivals = [Engine(plain(decoder), plain_config(config), lengths=lengths)] if has_rival else []
            results = replace(results, speed=results.speed | repeated([engine, *rivals], wanted, settings, repeats))
        if diagnose != "off" and decoder.shape != PLAIN:
            lookup = recording.lookup if replay else None
            results = diagnosed(results, decoder, settings, config, lookup, everywhere=diagnose == "all")
        if folder is not None:
            write_results(results, folder)
            (folder / PROGRESS_FILE).unlink(missing_ok=True)
    if cut := [sample.truncated for sample in results.samples if sample.truncated]:
        warn(
            f"{len(cut)} prompts were too long for the limit of {config.max_length}, and lost {sum(cut)} tokens in all."
        )
    say(f"Finished: {results!r}")
    return results


def plan_run(
    decoder: Decoder, prompts: Sequence[Prompt], settings: Settings, config: EngineConfig, replay: bool = False,
    trace: int = 0, baseline: bool = False, measures: Measures | None = None, outside: OutsideSource | None = None,
    samples: int | None = None,
) -> tuple[EngineConfig, dict[str, Any]]:  # fmt: skip
    """The config with its sizes settled, and all that the run depends on. `by_content` makes that an identity."""
    measures = measures or Measures()
    measures.check(prompts, replay)
    require(
        measures.diagnose != "all" or not decoder.drafter.shared_tokens,
        "diagnose 'all' drafts for each sample alone, so it cannot be used with shared_tokens.",
    )
    if measures.scorer:
        decoder.target.origin.require_tokenizer("a scorer")
    if replay:
        check_replayable(decoder, settings, config)
    max_length = check_prompts(decoder.target, prompts, settings, config.max_length)
    batch_size = min(config.batch_size or (REPLAY_BATCH if replay else 1), len(prompts) * sample_count(samples))
    check_room_for_roots(decoder.node_budget, batch_size)
    config = replace(config, batch_size=batch_size, max_length=max_length)
    run: dict[str, Any] = {
        "prompts": describe_prompts(prompts),
        "samples": describe_samples(samples),
        "settings": options_of(settings),
        "head_window": head_window(decoder, max_length),
        "engine": options_of(config) if decoder.rows_interact else without(options_of(config), "smaller_batches"),
    }
    run |= {"replay": replay, "trace": trace, "baseline": baseline, "hidden_states": outside and outside.identity()}
    return config, describe(decoder, settings) | run | measures.identity(prompts)


def claim_run(folder: Path, described: Mapping[str, Any]) -> bool:
    """Mark `folder` as this run's, or refuse one that is another's. Returns whether the run is finished."""
    identity = by_content(described)
    claim(folder / RUN_FILE, FORMAT, identity)
    if not (folder / SUMMARY_FILE).exists():
        return False
    manifest = read_json(folder / SUMMARY_FILE, FORMAT).get("manifest", {})
    changes = differences(by_content(manifest), without(identity, "baseline"))
    require(
        not changes,
        f"The results in {folder} were put there from another run: {'; '.join(changes)}. Move that folder away.",
    )
    return True


def versions() -> dict[str, Any]:
    return {name: version_of(name) for name in _PACKAGES} | {"python": platform.python_version()}


def describe_prompts(prompts: Sequence[Prompt]) -> dict[str, Any]:
    described = {"count": len(prompts), "digest": digest([prompt.identity() for prompt in prompts])}
    return described | {"benchmark": name} if (name := benchmark_of(prompts)) else described


def describe_samples(samples: int | None) -> int | None:
    """One sample is the same run as none asked for."""
    return count if (count := sample_count(samples)) > 1 else None


def plain_config(config: EngineConfig) -> EngineConfig:
    return replace(config, adaptive=False, speculate_up_to=None)


def _trained_on(decoder: Decoder, prompts: Sequence[Prompt]) -> list[int | str]:
    seen = decoder.drafter.training_prompts()

    def forms(prompt: Prompt) -> set[str]:
        """A corpus may know a prompt by its text or by its ids."""
        return {
            *map(prompt_digest, prompt.turns[:1]),
            prompt_digest(encode(decoder.target.origin, prompt)),
        }

    ids = [prompt.id for prompt in prompts if seen and forms(prompt) & seen]
    if ids:
        warn(f"The drafter's corpus holds {len(ids)} of these prompts, such as {ids[0]!r}. That flatters acceptance.")
    return ids


def _run(
    engine: Engine,
    prompts: Sequence[Prompt],
    settings: Settings,
    trace: int,
    journal: Path | None,
    manifest: dict[str, Any],
) -> Results:
    order = all_keys(prompts)
    if journal and journal.exists() and engine.decoder.rows_interact:
        say("A sample's rounds depend on the others in this run, so it starts again from the first.")
        journal.unlink()
    rows = resume_lines(journal) if journal else []
    done = {key_of(sample): sample for sample in map(Sample.from_json, rows)}
    traces = {key: row["trace"] for key, row in zip(done, rows, strict=True) if row.get("trace")}
    trace = min(trace, len(order))
    traced = {order[index * len(order) // trace] for index in range(trace)}
    tokenizer = engine.decoder.target.origin.tokenizer
    fresh, watch = [], Stopwatch()
    with progress("Decoding", len(order), len(done)) as update:
        for sample, request in converse(engine, prompts, settings, done, traced, watch):
            done[key_of(sample)] = sample
            fresh.append(sample)
            if request.trace is not None:
                tokens = sorted({token for entry in request.trace for token in entry["tokens"] + entry["emitted"]})
                pieces = {str(token): tokenizer.piece(token) for token in tokens} if tokenizer else {}
                traces[key_of(sample)] = naming_columns(sample) | {"rounds": request.trace, "pieces": pieces}
            if sample.error:
                warn(f"Turn {sample.turn} of prompt {sample.id!r} failed and stays out of the metrics. {sample.error}")
            if journal:
                append_line(journal, sample.to_json() | {"trace": traces.get(key_of(sample))})
            update(len(done))
    speed = speed_of(engine, [sample for sample in fresh if sample.ok], watch.seconds)
    choices = [asdict(call) for call in engine.stats.calls] if len(engine.policy.shapes) > 1 else []
    return Results(
        [done[key] for key in order], manifest, speed, [traces[key] for key in order if key in traces], choices
    )


def _with_quality(
    results: Results, decoder: Decoder, prompts: Sequence[Prompt], config: EngineConfig, measures: Measures
) -> Results:
    samples = results.samples
    if measures.likelihood or not claims_lossless(decoder.verifier):
        samples = with_likelihood(samples, loaded(decoder), config)
    if scorer := measures.find_scorer():
        samples = with_scores(samples, prompts, scorer, decoder.target.origin.require_tokenizer("a scorer"))
    return replace(results, samples=samples)


def beside_plain(results: Results, baseline: Results) -> Results:
    theirs, ours = by_content(baseline.manifest), by_content(results.manifest)
    for part in ("prompts", "settings", "target", "logits_function"):
        changes = differences(theirs.get(part) or {}, ours.get(part) or dict.fromkeys(theirs.get(part) or {}))
        require(not changes, f"The baseline has other {part}: {'; '.join(changes)}.")
    require(
        [*map(key_of, results.samples)] == [*map(key_of, baseline.samples)],
        "The baseline has another number of samples for each prompt. Run it with the same.",
    )
    samples = [with_plain_twin(*pair) for pair in zip(results.samples, baseline.samples, strict=True)]
    return replace(results, samples=samples, speed=results.speed | ratios(results.speed, baseline.speed))

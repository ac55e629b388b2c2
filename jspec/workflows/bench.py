"""Measure a `Run`, or repeat one from its manifest."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, cast

from jspec.common.console import say
from jspec.common.errors import require
from jspec.common.options import changed, flat_fields, to_flat
from jspec.decode import Decoder
from jspec.evaluation.evaluate import describe_prompts, evaluate
from jspec.evaluation.outside_replies import source_for_replay
from jspec.evaluation.recordings import import_checksums
from jspec.evaluation.results import RUN_FILE, SUMMARY_FILE, Results
from jspec.evaluation.timing import profile_rounds
from jspec.heads.shipped import heads_for
from jspec.identity import describe, for_settings, head_window
from jspec.models.outline import Outline
from jspec.models.weights import weights_digest
from jspec.storage.files import PathLike, read_json
from jspec.storage.identity import by_content, differences, warn_of_unrecorded
from jspec.storage.migrations.results import FORMAT, kept_defaults
from jspec.workflows.locations import Finder, located, moved_with
from jspec.workflows.options import Run, options_of_methods, resolve

# What a repeat must share with its original. The device and the kernel may differ.
_INPUTS = (
    "target", "drafter", "verifier", "prompts", "scorer", "hidden_states", "algorithms", "jax_threefry_partitionable",
    "logits_function",
)  # fmt: skip


def with_stored_defaults(run: Run, header: Path) -> Run:
    """In a folder that was begun with other defaults, options that are unset take those."""
    kept = kept_defaults(read_json(header, FORMAT), to_flat(run)) if header.exists() else {}
    if "depth" in kept:
        kept["depth"] = run.method.reachable(kept["depth"])
    if kept:
        say(f"{header.parent} keeps the defaults that it was made with: {kept}.")
    return changed(run, **kept)


def with_stored_head(run: Run, decoder: Decoder, folder: Path | None) -> tuple[Run, Decoder]:
    """Likewise, a run in a `folder` that was begun with an earlier shipped head keeps that one."""
    if folder is None or not (folder / RUN_FILE).exists():
        return run, decoder
    stored = read_json(folder / RUN_FILE, FORMAT).get("settings", {})
    return _with_the_head_it_had(run, decoder, stored.get("drafter", {}).get("weights"))


def bench(
    run: Run,
    out: PathLike,
    decoder: Decoder | None = None,
    baseline: Results | None = None,
    profile: PathLike | None = None,
) -> Results:
    """Pass the run's `decoder`, or its plain `baseline`, if it is at hand already."""
    require(not (profile and run.replay), "A replay never runs the target, so it takes no profile.")
    if decoder is None:
        run = with_stored_defaults(run, Path(out) / RUN_FILE)
    prompts = run.load_prompts()
    run.measures.check(prompts, run.replay)
    run, decoder = with_stored_head(run, decoder or run.load(layers=not run.replay), Path(out))
    results = evaluate(
        decoder,
        prompts,
        run.settings,
        run.engine,
        replay=run.replay,
        recordings=run.recordings,
        baseline=run.baseline and not run.replay and (baseline or True),
        hidden_states=run.hidden_states,
        trace=run.trace,
        samples=run.samples,
        out=out,
        options=_for_manifest(run, decoder),
        **asdict(run.measures),
    )
    if profile is not None:
        profile_rounds(for_settings(decoder, run.settings), results, profile)
    return results


def _for_manifest(run: Run, decoder: Decoder) -> dict[str, Any]:
    """Every option of a `Run`, with the target's revision and dtype pinned."""
    origin = decoder.target.origin
    pinned = f"{origin.name.partition('@')[0]}@{origin.revision}" if origin.revision else run.model.name
    values = to_flat(run) | {"target": pinned, "dtype": decoder.target.dtype.name}
    return {name: values[name] for name in flat_fields(Run)}  # A command adds others, such as where to write.


def repeat(earlier: PathLike, out: PathLike, profile: PathLike | None = None) -> Results:
    """Run again what a summary.json, or the folder that holds one, describes."""
    path = Path(earlier) / SUMMARY_FILE if Path(earlier).is_dir() else Path(earlier)
    manifest = read_json(path, FORMAT).get("manifest", {})
    require("server" not in manifest, f"{path} comes from a server. To repeat it, give its options with --endpoint.")
    require(
        manifest.get("options"), f"{path} comes from objects in a Python script, so only that script can repeat it."
    )
    run = _run_of(manifest["options"], partial(moved_with, path))
    decoder = run.load(layers=not run.replay)
    outside, decoder = source_for_replay(run.hidden_states, decoder, run.settings, run.replay)
    import_checksums(decoder.target, run.recordings)
    run, decoder = _with_the_head_it_had(run, decoder, manifest["drafter"]["weights"])
    if "head_window" not in manifest and head_window(decoder):  # It was made before heads had windows.
        run = changed(run, drafter_options=run.method.drafter_options | {"window": 0})
        decoder = decoder.replace(drafter=run.method.build_decoder(cast(Outline, decoder.target)).drafter)
    prompts = run.load_prompts()
    now = by_content(describe(decoder, run.settings)) | run.measures.identity(prompts)
    now |= {"prompts": describe_prompts(prompts), "hidden_states": outside and outside.identity()}
    then, inputs = by_content(manifest), {key: now[key] for key in _INPUTS}
    changes = differences(then, inputs)
    require(not changes, f"The run cannot be repeated, because its inputs have changed: {'; '.join(changes)}.")
    warn_of_unrecorded(then, inputs, path)
    results = bench(run, out, decoder, profile=profile)
    if (factors := manifest.get("factors")) and not results.factors:
        (results := results.with_factors(**factors)).save(out)
    return results


def _run_of(stored: dict[str, Any], find: Finder) -> Run:
    """The record that a manifest's options describe, with its files where they lie now."""

    def found(values: dict[str, Any], known: Any) -> dict[str, Any]:
        now = {name: located(value, known[name], find) if name in known else value for name, value in values.items()}
        for name in now:
            if now[name] != values[name]:
                say(f"{values[name]} is gone, so {now[name]} is taken for it.")
        return now

    values = found(stored, flat_fields(Run))
    tables = {table: found(values.get(table, {}), known) for table, known in options_of_methods(Run, values).items()}
    return resolve(Run, values | tables)


def _with_the_head_it_had(run: Run, decoder: Decoder, weights: str | None) -> tuple[Run, Decoder]:
    """A run that took the shipped head may have been made before a newer one shipped."""
    took_it = decoder.notes["drafter"]["options"].get("draft", "") in (None, "shipped")
    if took_it and weights_digest(decoder.drafter) != weights:
        target = cast(Outline, decoder.target)
        for name in list(heads_for(target))[1:]:
            earlier = changed(run, draft=name)
            if weights_digest((rebuilt := earlier.method.build_decoder(target)).drafter) == weights:
                say(f"The run was made with the head {name}.")
                return earlier, rebuilt
    return run, decoder

"""A benchmark from options, and its repeat from a manifest."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import cast

from jspec.build import describe, for_settings
from jspec.common.console import say
from jspec.common.errors import require
from jspec.common.option_groups import changed, flat_fields, from_flat, group, to_flat
from jspec.data.prompt import Prompt
from jspec.data.prompts import load_prompts, spread_over_categories
from jspec.data.tally import BadRows
from jspec.decode import Decoder
from jspec.evaluation.evaluate import describe_prompts, evaluate
from jspec.evaluation.measures import Measures
from jspec.evaluation.recordings import recall_weights
from jspec.evaluation.results import RUN_FILE, SUMMARY_FILE, Results
from jspec.evaluation.timing import profile_rounds
from jspec.heads.shipped import heads_for
from jspec.models.model import Model
from jspec.models.weights import weights_digest
from jspec.storage.files import PathLike, read_json
from jspec.storage.identity import Fields, differences, warn_of_unknowns
from jspec.storage.migrations.results import FORMAT
from jspec.workflows.options import DecodingOptions

# What a repeat must share with its original. The device and the kernel may differ.
_INPUTS = ("target", "drafter", "verifier", "prompts", "algorithms", "jax_threefry_partitionable")


@dataclass(frozen=True)
class BenchOptions(DecodingOptions):
    prompts: str = "builtin"
    """A file, a folder, a pattern or an hf://datasets/ path. Or a set: spec-bench, mt-bench, gsm8k, math500,
    humaneval, mbpp, alpaca, or builtin for 20 model-written prompts."""
    column: str | None = None
    """Where a row's prompt or conversation is, if the usual names do not say."""
    bad_rows: BadRows = "refuse"
    """skip leaves out the rows that cannot be used, and counts them by cause."""
    limit: int | None = None
    """A second spelling of subset."""
    subset: int | None = None
    """Take this many prompts, with each of the set's groups in its true proportion."""
    spread: bool = False
    """With subset, take the first prompt of each category, then the second, and so on, whatever their proportions."""
    category: tuple[str, ...] = ()
    """Take only these categories or groups."""
    replay: bool = False
    """Record the target once, and compute the rounds from that. Gives no speed."""
    recordings: str | None = None
    """The folder for recordings. The default is in the user's cache."""
    trace: int = 0
    """Store every round's tree for this many samples."""
    baseline: bool = True
    """In a live run, also time plain decoding and the stages of a round."""
    measures: Measures = group(Measures)

    def load_prompts(self) -> list[Prompt]:
        load = partial(load_prompts, self.prompts, category=self.category, column=self.column, bad_rows=self.bad_rows)
        if not self.spread:
            return load(self.limit, subset=self.subset)
        counts = {self.limit, self.subset} - {None}
        require(len(counts) == 1, "spread needs one number of prompts. Give subset.")
        return spread_over_categories(load(), cast(int, counts.pop()))


def with_stored_defaults(options: BenchOptions, header: Path) -> BenchOptions:
    """If the folder of `header` was made when some defaults were different, options that are unset take those."""
    stored, method = read_json(header, FORMAT).get("defaults", {}) if header.exists() else {}, options.method
    is_unset = {
        "depth": method.depth is None and method.drafter != "none" and not method.growth_options.get("paths"),
        "coupled": method.coupled is None,
        "spread": options.limit is not None,
    }
    kept = {name: value for name, value in stored.items() if is_unset[name]}
    if "depth" in kept:
        kept["depth"] = min(kept["depth"], method.predicted_tokens() or kept["depth"])
    if kept:
        say(f"{header.parent} keeps the defaults that it was made with: {kept}.")
    return changed(options, **kept) if kept else options


def bench(
    options: BenchOptions,
    out: PathLike,
    decoder: Decoder | None = None,
    baseline: Results | None = None,
    profile: PathLike | None = None,
) -> Results:
    """`decoder` and `baseline` save loading or running again what the options describe."""
    require(not (profile and options.replay), "A replay never runs the target, so it takes no profile.")
    if decoder is None:
        options = with_stored_defaults(options, Path(out) / RUN_FILE)
    prompts = options.load_prompts()
    options.measures.check(prompts, options.replay)
    decoder = decoder or options.load(layers=not options.replay)
    origin = decoder.target.origin
    pinned = f"{origin.name.partition('@')[0]}@{origin.revision}" if origin.revision else options.model.target
    own = flat_fields(BenchOptions)  # A command adds options of its own, such as where to write.
    flat = to_flat(options) | {"target": pinned, "dtype": decoder.target.dtype.name}
    results = evaluate(
        decoder,
        prompts,
        options.settings,
        options.engine,
        replay=options.replay,
        recordings=options.recordings,
        baseline=options.baseline and not options.replay and (baseline or True),
        trace=options.trace,
        out=out,
        options={key: value for key, value in flat.items() if key in own},
        **asdict(options.measures),
    )
    if profile is not None:
        profile_rounds(for_settings(decoder, options.settings), results, profile)
    return results


def repeat(run: PathLike, out: PathLike, profile: PathLike | None = None) -> Results:
    """Run again what a summary.json, or the folder that holds one, describes."""
    path = Path(run) / SUMMARY_FILE if Path(run).is_dir() else Path(run)
    manifest = read_json(path, FORMAT).get("manifest", {})
    require(
        manifest.get("options"), f"{path} comes from objects in a Python script, so only that script can repeat it."
    )
    options = from_flat(BenchOptions, manifest["options"])
    decoder = options.load(layers=not options.replay)
    recall_weights(decoder.target, options.recordings)
    options, decoder = _with_the_head_it_had(options, decoder, manifest["drafter"]["weights"])
    now = describe(decoder, options.settings) | {"prompts": describe_prompts(options.load_prompts())}
    now["target"] = now["target"].without("name")  # The options name it with its revision.
    now["verifier"] = now["verifier"].without("lossless")  # A claim changes no result.
    inputs = Fields({key: now[key] for key in _INPUTS}, now.defaults)
    changes = differences(manifest, inputs)
    require(not changes, f"The run cannot be repeated, because its inputs have changed: {'; '.join(changes)}.")
    warn_of_unknowns(manifest, inputs, path)
    return bench(options, out, decoder, profile=profile)


def _with_the_head_it_had(options: BenchOptions, decoder: Decoder, weights: str) -> tuple[BenchOptions, Decoder]:
    """A run that took the shipped head may have been made before a newer one shipped."""
    took_it = describe(decoder)["drafter"]["options"].get("draft", "") is None
    if took_it and weights_digest(decoder.drafter) != weights:
        target = cast(Model, decoder.target)
        for name in list(heads_for(target))[1:]:
            earlier = changed(options, draft=name)
            if weights_digest((rebuilt := earlier.method.build_decoder(target)).drafter) == weights:
                say(f"The run was made with the head {name}.")
                return earlier, rebuilt
    return options, decoder

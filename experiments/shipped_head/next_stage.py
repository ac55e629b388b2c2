"""Stage 3 of the shipped head: go on from shipped@2 on more varied prompts, after a comparison of objectives.

    python experiments/shipped_head/next_stage.py JOB

Run the jobs short, long, compare, broad, settle, finish and judge. Each resumes, and the first two can run at once.
"""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import tyro
from carry_over import carried_over
from prompts import LONG, MORE_LONG, MORE_SHORT, SHORT, draw_prompts
from stage import CORPORA, TRAINING, VOCABULARY

import jspec
from jspec.data.prompts import load_prompts
from jspec.data.sample import prompt_digest
from jspec.evaluation.estimates import Estimate
from jspec.evaluation.metrics import Figures
from jspec.evaluation.tables import Table
from jspec.heads.shipped import embedding_signs
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.store import feature_cache
from jspec.storage.files import read_lines, write_lines, write_text
from jspec.training.features import read_features
from jspec.training.validation import Validation

START, BASELINE, EARLIER_PROMPTS = "shipped@2", "sharpened", "earlier_prompts"
PROMPTS = {"short": SHORT | MORE_SHORT, "long": LONG | MORE_LONG}
TOKENS = {"short": 589_063, "long": 143_186}  # Of replies.
HELD_OUT = {"short": 130, "long": 40}  # The first samples, which nothing trains on.
COMPARED, STEPS = {"short": 800, "long": 150}, 50  # The comparison takes the samples up to these.
BROAD = {"short": 3463, "long": 865}  # And the job broad up to these.
CHANGES: dict[str, dict[str, Any]] = {
    BASELINE: {},  # The options with which stage 2 ended.
    "colder": {"target_temperature": 0.5},  # In all, 0.25.
    "deeper": {"unroll": 7, "unroll_decay": 0.9},
    "own_width": {"own_tree_width": 4},
    "lk_hybrid": {"loss": "lk_hybrid", "target_temperature": 0.5},
    "expected_length": {"loss": "expected_length", "target_temperature": 0.5},
    "own_trees": {"own_tree_width": 4, "own_tree_nodes": 16},
    EARLIER_PROMPTS: {},  # Only the kinds of prompt that stages 1 and 2 had.
}
TREE = jspec.TrainConfig(validation_depth=6, validation_width=4, validation_nodes=16)  # As in shipped.toml.


@dataclass(frozen=True)
class Options:
    job: tyro.conf.Positional[Literal["short", "long", "compare", "broad", "settle", "finish", "judge"]]
    evaluation: tuple[str, ...] = ("builtin", "spec-bench")
    """Prompts that must not be trained on. A public set could hold one of them."""
    runs: Path = Path("runs/shipped")
    """Holds the texts in sources/, and gets the target's features and the folder 3."""


class Stage:
    def __init__(self, options: Options):
        self.options, self.out, self.features = options, options.runs / "3", str(options.runs / "features")
        self.target = jspec.load_target()
        self.start = jspec.load_head(START, self.target)
        self.seen = set(self.start.notes.get("training_prompts", "").split())
        self.config = replace(
            TRAINING, feature_folder=self.features, lr_schedule="linear", unroll=4, loss="sharpened",
            learning_rate=1.5e-3,
        )  # fmt: skip

    def write_corpus(self, part: str) -> None:
        _, max_length, batching = CORPORA[part]
        if not (prompts := self.out / f"{part}.jsonl").exists():
            write_lines(prompts, draw_prompts(self.options.runs / "sources", PROMPTS[part], 3, self.seen))
        config = jspec.CorpusConfig(max_new_tokens=160, max_length=max_length, seed=3)
        jspec.build_corpus(
            self.target, TOKENS[part], prompts, config,
            out=self.out / part, feature_folder=self.features, feature_taps=self.start.taps, **batching,
        )  # fmt: skip

    @functools.cached_property
    def corpora(self) -> dict[str, jspec.Corpus]:
        return {part: jspec.Corpus.load(self.out / part) for part in PROMPTS}

    @functools.cached_property
    def held_out(self) -> list[jspec.CorpusSample]:
        return [sample for part, corpus in self.corpora.items() for sample in corpus[: HELD_OUT[part]]]

    def to_train_on(self, ends: dict[str, int] | None = None) -> list[jspec.CorpusSample]:
        barred = {prompt_digest(prompt.turns[0]) for name in self.options.evaluation for prompt in load_prompts(name)}
        barred |= {sample.prompt for sample in self.held_out}
        samples = (one for part, corpus in self.corpora.items() for one in corpus[: ends and ends[part]])
        return [sample for sample in samples if sample.prompt not in barred]

    @functools.cached_property
    def earlier_kinds(self) -> set[str]:
        prompts = (prompt for part in PROMPTS for prompt in load_prompts(self.out / f"{part}.jsonl"))
        return {prompt_digest(prompt.turns[0]) for prompt in prompts if prompt.category in SHORT | LONG}

    def train(self, name: str, init: jspec.Head, samples: list[jspec.CorpusSample], **changes: Any) -> jspec.Head:
        corpus, config = jspec.Corpus(samples, self.target.identity()), replace(self.config, **changes)
        return jspec.train(self.target, corpus, config, init=init, out=self.out / "runs" / name)

    @functools.cached_property
    def validation(self) -> Validation:
        cache = feature_cache(self.features, LocalSource(self.target, self.config.row_length))

        def taps_in(row: Any) -> Any:
            return read_features(cache, row, self.start.taps)[0, :, : -self.target.hidden_size].astype("float32")

        return Validation(self.target, self.held_out, taps_in, self.config.row_length, TREE)

    def measure(self, name: str, head: jspec.Head) -> tuple[Estimate, Estimate]:
        """The held-out acceptance length, and that on the earlier kinds of prompt."""
        if not (path := self.out / "replays" / f"{name}.jsonl").exists():
            write_lines(path, (sample.to_json() for sample in self.validation.replayed(head)))
        figures = Figures.of([jspec.Sample.from_json(line) for line in read_lines(path)])
        by_kind = figures.split(lambda one: self.validation.samples[int(one.id)].prompt in self.earlier_kinds)
        print(f"{name}: {figures.acceptance_length().value:.3f}", flush=True)
        return figures.acceptance_length(), by_kind[True].acceptance_length()

    def tabulate(self, found: dict[str, tuple[Estimate, Estimate]], file: str) -> None:
        """Each head against the first, paired by held-out sample."""
        first, (whole, part) = next(iter(found.items()))
        rows = [[name, own.value, _shown(own - whole), _shown(some - part)] for name, (own, some) in found.items()]
        columns = ["head", "held-out acceptance length", f"less {first}, paired", "on the earlier kinds of prompt"]
        table = Table(f"{len(self.validation.samples)} held-out samples", columns, rows)
        table.print()
        write_text(self.out / file, table.markdown())

    def compare(self) -> None:
        samples, found = self.to_train_on(COMPARED), {}
        for name, changes in CHANGES.items():
            own = [one for one in samples if name != EARLIER_PROMPTS or one.prompt in self.earlier_kinds]
            found[name] = self.measure(name, self.train(name, self.start, own, steps=STEPS, epochs=None, **changes))
        self.tabulate(found | {START: self.measure(START, self.start)}, "comparison.md")

    def broad(self) -> None:
        """A first pass at a constant rate, with few unroll steps, which are cheap."""
        start = carried_over(self.start, self.target, self.start.taps, None)
        changes = {"lr_schedule": "constant", "learning_rate": 3e-3, "unroll": 3, "loss": "cross_entropy"}
        self.train("broad", start, self.to_train_on(BROAD), **changes)

    def settle(self) -> None:
        """A pass over all the text as the rate falls, unrolled as deep as the default tree."""
        broad = jspec.load_head(self.out / "runs" / "broad", self.target)
        self.train("settled", broad, self.to_train_on(), learning_rate=2.5e-3, unroll=6, unroll_decay=0.85)

    def finish(self) -> None:
        """Training has all tokens. The head that ships has fewer, since every engine reads their rows in each step."""
        counts = jspec.Corpus(self.to_train_on()).token_counts(self.target.vocab_size)
        counts[np.asarray(self.start.token_ids())] += 1
        vocabulary = np.sort(np.argsort(-counts, kind="stable")[:VOCABULARY])
        head = jspec.load_head(self.out / "runs" / "settled", self.target)
        head = carried_over(head, self.target, head.taps, vocabulary)
        head.notes["target"] = head.notes["target"] | {"embedding_signs": embedding_signs(self.target)}
        jspec.save_head(head, self.out / "head", compact=True)

    def judge(self) -> None:
        heads = {START: self.start, "shipped@3": jspec.load_head(self.out / "head", self.target)}
        self.tabulate({name: self.measure(name, head) for name, head in heads.items()}, "head.md")


def _shown(difference: Estimate) -> str:
    interval = " ({:+.3f} to {:+.3f})".format(*difference.interval) if difference.interval else ""
    return f"{difference.value:+.3f}{interval}"


def main(options: Options) -> None:
    stage = Stage(options)
    stage.write_corpus(options.job) if options.job in PROMPTS else getattr(stage, options.job)()


if __name__ == "__main__":
    main(tyro.cli(Options))

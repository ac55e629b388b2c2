"""Stage 3 of the shipped head: go on from shipped@2 on more varied prompts, with the objective that wins a comparison.

    python experiments/shipped_head/next_stage.py JOB [--tokens N]

Run the jobs short, long, compare and train. Each resumes. The first two can run at once, and a larger --tokens extends
them. Several processes can share compare, each with its own --only; then run it once more with none.
"""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import tyro
from prompts import LONG, MORE_LONG, MORE_SHORT, SHORT, draw_prompts
from stage import CORPORA, TRAINING

import jspec
from jspec.data.prompts import load_prompts
from jspec.data.sample import prompt_digest
from jspec.evaluation.estimates import Estimate
from jspec.evaluation.metrics import Figures
from jspec.evaluation.tables import Table
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.store import feature_cache
from jspec.storage.files import read_json, write_json, write_lines, write_text
from jspec.training.features import read_features
from jspec.training.validation import Validation

START, BASELINE, EARLIER_PROMPTS = "shipped@2", "sharpened", "earlier_prompts"
# Each corpus's prompts, and its share of the tokens.
PARTS = {"short": (SHORT | MORE_SHORT, 0.78), "long": (LONG | MORE_LONG, 0.22)}
CHANGES: dict[str, dict[str, Any]] = {
    BASELINE: {},  # How stage 2 ended.
    "lk_hybrid": {"loss": "lk_hybrid", "target_temperature": 0.5},
    "expected_length": {"loss": "expected_length", "target_temperature": 0.5},
    "own_width": {"own_tree_width": 4},
    "own_trees": {"own_tree_width": 4, "own_tree_nodes": 16},
    EARLIER_PROMPTS: {},  # Only the kinds of prompt that stages 1 and 2 had.
}
TREE = jspec.TrainConfig(validation_depth=6, validation_width=4, validation_nodes=16)  # As in shipped.toml.


@dataclass(frozen=True)
class Options:
    job: tyro.conf.Positional[Literal["short", "long", "compare", "train"]]
    tokens: int = 600_000
    """Of replies, in both corpora together. The other jobs use all that has been written."""
    held_out: int = 200
    """The first samples, of both corpora together, which nothing trains on."""
    steps: int = 80
    """Of each run in the comparison."""
    only: tuple[str, ...] = tuple(CHANGES)
    """The runs of the comparison to train."""
    winner: str | None = None
    """The run whose options train takes. The default is the comparison's winner."""
    epochs: float = 2
    """Of train."""
    learning_rate: float = 1.5e-3
    evaluation: tuple[str, ...] = ("builtin", "spec-bench")
    """Prompts that must not be trained on. The target could write one of them by chance."""
    runs: Path = Path("runs/shipped")
    """Holds the texts in sources/, and gets the target's features and the folder 3."""


class Stage:
    def __init__(self, options: Options):
        self.options, self.out, self.features = options, options.runs / "3", str(options.runs / "features")
        self.target = jspec.load_target()
        self.start = jspec.load_head(START, self.target)
        self.config = replace(
            TRAINING, feature_folder=self.features, lr_schedule="linear", unroll=4, loss="sharpened",
            learning_rate=options.learning_rate,
        )  # fmt: skip

    def write_corpus(self, part: str) -> None:
        (counts, share), (_, max_length, batching) = PARTS[part], CORPORA[part]
        if not (prompts := self.out / f"{part}.jsonl").exists():
            seen = set(self.start.notes.get("training_prompts", "").split())
            write_lines(prompts, draw_prompts(self.options.runs / "sources", counts, 3, seen))
        config = jspec.CorpusConfig(max_new_tokens=160, max_length=max_length, seed=3)
        jspec.build_corpus(
            self.target, round(share * self.options.tokens), prompts, config,
            out=self.out / part, feature_folder=self.features, feature_taps=self.start.taps, **batching,
        )  # fmt: skip

    @functools.cached_property
    def samples(self) -> tuple[list[jspec.CorpusSample], list[jspec.CorpusSample]]:
        """Those to train on, and those held out. The head has seen none of the latter's prompts."""
        sets = map(load_prompts, self.options.evaluation)
        barred = {prompt_digest(prompt.turns[0]) for prompts in sets for prompt in prompts}
        seen, rest, held_out = set(self.start.notes.get("training_prompts", "").split()), [], []
        for part, (_, share) in PARTS.items():
            own = [sample for sample in jspec.Corpus.load(self.out / part) if sample.prompt not in barred]
            count = round(share * self.options.held_out)
            held_out += [sample for sample in own[:count] if sample.prompt not in seen]
            rest += own[count:]
        barred = {sample.prompt for sample in held_out}
        return [sample for sample in rest if sample.prompt not in barred], held_out

    @functools.cached_property
    def earlier_kinds(self) -> set[str]:
        prompts = (prompt for part in PARTS for prompt in load_prompts(self.out / f"{part}.jsonl"))
        return {prompt_digest(prompt.turns[0]) for prompt in prompts if prompt.category in SHORT | LONG}

    def trained(self, name: str, **length: Any) -> jspec.Head:
        samples = [one for one in self.samples[0] if name != EARLIER_PROMPTS or one.prompt in self.earlier_kinds]
        config = replace(self.config, **{"epochs": None} | length | CHANGES[name])
        run = "-".join(map(str, (name, len(samples), *length.values(), config.learning_rate)))
        corpus = jspec.Corpus(samples, self.target.identity())
        return jspec.train(self.target, corpus, config, init=self.start, out=self.out / "runs" / run)

    def measure(self, heads: dict[str, jspec.Head], file: str) -> dict[str, Estimate]:
        """Write a table, and return each head's acceptance less the first head's, paired by held-out sample."""
        length = self.config.row_length
        cache = feature_cache(self.features, LocalSource(self.target, length))

        def taps_in(row: Any) -> Any:
            return read_features(cache, row, self.start.taps)[0, :, : -self.target.hidden_size].astype("float32")

        validation, found = Validation(self.target, self.samples[1], taps_in, length, TREE), {}
        is_earlier = [sample.prompt in self.earlier_kinds for sample in validation.samples]
        for name, head in heads.items():
            figures = Figures.of(validation.replayed(head))
            earlier = figures.split(lambda sample: is_earlier[int(sample.id)]).get(True, figures)
            found[name] = figures.acceptance_length(), earlier.acceptance_length()
        first, (whole, part) = next(iter(found.items()))
        rows = [
            [name, own.value, _shown(own - whole), _shown(of_part - part)] for name, (own, of_part) in found.items()
        ]
        columns = ["head", "held-out acceptance length", f"less {first}, paired", "on the earlier kinds of prompt"]
        table = Table(f"{len(is_earlier)} held-out samples", columns, rows)
        table.print()
        write_text(self.out / file, table.markdown())
        return {name: own - whole for name, (own, _) in found.items()}

    def compare(self) -> None:
        heads = {name: self.trained(name, steps=self.options.steps) for name in self.options.only}
        if next(iter(heads)) == BASELINE and len(heads) > 1:
            gains = self.measure(heads | {START: self.start}, "comparison.md")
            clear = {name: gains[name].value for name in heads if (gains[name].interval or (0,))[0] > 0}
            write_json(self.out / "winner.json", {"winner": (winner := max(clear, key=clear.get, default=BASELINE))})
            print(f"The winner is {winner}.")

    def train(self) -> None:
        winner = self.options.winner or read_json(self.out / "winner.json")["winner"]
        jspec.save_head(self.trained(winner, epochs=self.options.epochs), self.out / "head", compact=True)
        self.measure({START: self.start, winner: jspec.load_head(self.out / "head", self.target)}, "head.md")


def _shown(difference: Estimate) -> str:
    interval = " ({:+.3f} to {:+.3f})".format(*difference.interval) if difference.interval else ""
    return f"{difference.value:+.3f}{interval}"


def main(options: Options) -> None:
    stage = Stage(options)
    {"compare": stage.compare, "train": stage.train}.get(options.job, lambda: stage.write_corpus(options.job))()


if __name__ == "__main__":
    main(tyro.cli(Options))

"""Short training runs that each differ from one baseline, scored on held-out samples of the recipe's corpus.

    python experiments/shipped_head/search.py CORPUS [--only NAME ...]

It writes experiments/results/training/search.md. Finished runs are reused, and several processes may share the work.
"""

from dataclasses import replace
from pathlib import Path

import tyro

import jspec
from jspec.evaluation.tables import Table
from jspec.storage.files import read_lines, write_text
from jspec.training.packing import pack

BUDGET = 95_000  # Supervised tokens seen.
BASELINE = jspec.TrainConfig(
    recipe="plain", batch_tokens=896, row_length=896, unroll=3, draft_vocab=16_384, sampled_vocab=2048,
    validation_samples=48, feature_folder="runs/shipped/features",
)  # fmt: skip
WIRED = {"taps": (0, 15, 27), "wired": True}
CHANGES = {
    "eagle3": {},
    "eagle3-unroll-1": {"unroll": 1},
    "eagle1": {"arch": "eagle1"},
    "eagle1-unroll-1": {"arch": "eagle1", "unroll": 1},
    "muon": {"optimizer": "muon"},
    "sharpened": {"loss": "sharpened"},
    "wired": {"arch_options": WIRED},
    "wired-theta": {"arch_options": WIRED | {"rope_theta": 1e9}},
    "wired-theta-muon": {"arch_options": WIRED | {"rope_theta": 1e9}, "optimizer": "muon", "learning_rate": 5e-3},
}


def main(corpus: Path, /, only: tuple[str, ...] = tuple(CHANGES), out: Path = Path("runs/shipped/search")) -> None:
    target, whole = jspec.load_target(), jspec.Corpus.load(corpus)
    samples = replace(whole, samples=whole.samples[:2000])  # More than a short run reads.
    trained_on = samples.samples[BASELINE.validation_samples :]
    for name in only:
        config = replace(BASELINE, **CHANGES[name])
        # A step is one row, and how full the rows are depends on the unroll length.
        per_step = pack(trained_on, config.row_length, config.unroll).supervised.sum(axis=1).mean()
        jspec.train(target, samples, replace(config, steps=round(int(BUDGET / per_step), -1)), out=out / name)
    finished = [name for name in CHANGES if (out / name / "config.json").exists()]
    last = {name: list(read_lines(out / name / "metrics.jsonl"))[-1] for name in finished}
    rows = [[name, row["tokens"], row["acceptance_length"]] for name, row in last.items()]
    table = Table("Short runs", ["run", "supervised tokens seen", "held-out acceptance length"], rows)
    table.print()
    write_text(Path(__file__).parents[1] / "results/training/search.md", table.markdown())


if __name__ == "__main__":
    tyro.cli(main)

"""One stage in the training of the shipped head: new prompts, the target's replies to them, and training on those.

    python experiments/shipped_head/stage.py STAGE JOB

Run the jobs short, long, broad and settle of stage 1, then those of stage 2. Each resumes. A stage's first two jobs
can run at once, and in stage 2 so can the third.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from carry_over import carried_over, refit
from prompts import LONG, SHORT, draw_prompts

import jspec
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.store import feature_cache
from jspec.storage.files import write_lines

TAPS = (1, 15, 27)  # SGLang cannot read tap 0, the embedding.
VOCABULARY = 32_768
HELD_OUT = 32  # Samples of each corpus.
# Each corpus's prompts and longest sample. Short samples leave room for a large batch,
# and long prompts are read faster in large chunks.
CORPORA = {"short": (SHORT, 448, {"batch_size": 128}), "long": (LONG, 1280, {"batch_size": 48, "prefill_chunk": 96})}
TOKENS = {1: {"short": 502_302, "long": 125_035}, 2: {"short": 240_000, "long": 80_000}}  # Of replies, by stage.
BROAD_SHORT, BROAD_LONG = 2200, 954  # Stage 1's first run takes the samples up to these.
TRAINING = jspec.TrainConfig(
    epochs=1, row_length=1280, batch_tokens=3840, sampled_vocab=3072, optimizer="muon", learning_rate=3e-3,
    warmup_steps=10, checkpoint_every=20,
)  # fmt: skip


@dataclass(frozen=True)
class Options:
    stage: tyro.conf.Positional[Literal[1, 2]]
    job: tyro.conf.Positional[Literal["short", "long", "broad", "settle"]]
    runs: Path = Path("runs/shipped")
    """Holds the texts in sources/, and gets the target's features and a folder for each stage."""

    @property
    def out(self) -> Path:
        return self.runs / str(self.stage)

    @property
    def features(self) -> str:
        return str(self.runs / "features")

    def corpora(self, stage: int) -> tuple[jspec.Corpus, ...]:
        return tuple(jspec.Corpus.load(self.runs / str(stage) / name) for name in CORPORA)


def write_corpus(options: Options, target: jspec.Model, start: jspec.Head) -> None:
    (counts, max_length, batching), prompts = CORPORA[options.job], options.out / f"{options.job}.jsonl"
    if not prompts.exists():
        seen = set(start.notes["training_prompts"].split())
        write_lines(prompts, draw_prompts(options.runs / "sources", counts, options.stage, seen))
    config = jspec.CorpusConfig(max_new_tokens=160, max_length=max_length)
    jspec.build_corpus(
        target, TOKENS[options.stage][options.job], prompts, config,
        out=options.out / options.job, feature_folder=options.features, feature_taps=TAPS, **batching,
    )  # fmt: skip


def with_prompts_supervised(corpus: jspec.Corpus, opening: int) -> jspec.Corpus:
    """The target has read the passages already, so its distributions over them are labels that cost nothing more."""
    return jspec.Corpus([replace(one, spans=((opening, len(one.token_ids)),)) for one in corpus], corpus.target)


def carry_over(options: Options, target: jspec.Model, head: jspec.Head) -> None:
    """Give the first head new taps and a larger vocabulary. Other people's text then teaches it words and names."""
    short, long = options.corpora(1)
    short, long = short[HELD_OUT:BROAD_SHORT], long[HELD_OUT:BROAD_LONG]
    opening = int(np.argmax(short[0].token_ids[:30] != long[0].token_ids[:30]))  # The template's system prompt.
    corpus = jspec.Corpus.mix([short, with_prompts_supervised(long, opening)])
    counts = corpus.token_counts(target.vocab_size)
    counts[np.asarray(head.token_ids())] += 1
    head = carried_over(head, target, TAPS, np.sort(np.argsort(-counts, kind="stable")[:VOCABULARY]))
    samples = [*short[:300], *long[:150]]
    source = LocalSource(target, max(len(sample.token_ids) for sample in samples))
    refit(head, target, feature_cache(options.features, source), samples)
    config = replace(TRAINING, feature_folder=options.features, lr_schedule="constant", unroll=2)
    jspec.train(target, corpus, config, init=head, out=options.out / "broad")


def go_over_again(options: Options, target: jspec.Model, head: jspec.Head) -> None:
    """A second pass over stage 1's replies costs far less than writing new ones."""
    corpus = jspec.Corpus.mix([part[HELD_OUT:] for part in options.corpora(1)])
    config = replace(TRAINING, feature_folder=options.features, lr_schedule="constant", unroll=3, learning_rate=2e-3)
    jspec.train(target, corpus, config, init=head, out=options.out / "broad")


def settle(options: Options, target: jspec.Model, _: jspec.Head) -> None:
    """The head ends on text of the target's own, which is what it will draft, as the rate falls."""
    (short, long), broad = options.corpora(options.stage), jspec.load_head(options.out / "broad", target)
    first, rate = (BROAD_SHORT, 3e-3) if options.stage == 1 else (HELD_OUT, 2e-3)
    config = replace(
        TRAINING, feature_folder=options.features, lr_schedule="linear", unroll=4, loss="sharpened", learning_rate=rate
    )
    corpus = jspec.Corpus.mix([short[first:], long[HELD_OUT:]])
    head = jspec.train(target, corpus, config, init=broad, out=options.out / "settled")
    jspec.save_head(head, options.out / "head", compact=True)


def main(options: Options) -> None:
    target = jspec.load_target()
    start, broad = ("shipped@1", carry_over) if options.stage == 1 else (options.runs / "1" / "head", go_over_again)
    {"broad": broad, "settle": settle}.get(options.job, write_corpus)(options, target, jspec.load_head(start, target))


if __name__ == "__main__":
    main(tyro.cli(Options))

"""What a run measures besides its rounds: repeated timings, the likelihood and score of its replies, a diagnosis."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np

from jspec.common.console import progress
from jspec.common.errors import require, unknown
from jspec.core import plugins
from jspec.data.prompt import Prompt
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.requests import Sample
from jspec.evaluation.metrics import log_likelihood
from jspec.evaluation.scorers import SCORERS, Scorer, numeric_fault
from jspec.hidden_states.local import LocalSource
from jspec.models.tokenizer import Tokenizer
from jspec.storage.fingerprints import fingerprint
from jspec.storage.identity import digest, options_of

Diagnose = Literal["off", "causes", "all"]
MAX_REPEATS = 1000


@dataclass(frozen=True)
class Measures:
    repeats: int = 1
    """Time the run this many times, in turns with plain decoding, for an interval around its speed."""
    scorer: str | None = None
    """Score each last turn against the prompt's answer: exact, number, or path/file.py:function."""
    likelihood: bool = False
    """Also measure the target's log-likelihood of each reply. A lossy verifier's is always measured."""
    diagnose: Diagnose = "causes"
    """causes notes why each replayed or traced round ended. all needs --replay, and also drafts at every position,
    for ceilings and for every smaller budget of nodes."""

    def __post_init__(self) -> None:
        require(1 <= self.repeats <= MAX_REPEATS, f"repeats must be from 1 to {MAX_REPEATS:,}, not {self.repeats}.")
        if self.diagnose not in get_args(Diagnose):
            raise unknown("diagnose", self.diagnose, get_args(Diagnose))

    def find_scorer(self) -> Scorer | None:
        return plugins.find("scorer", self.scorer, SCORERS).build if isinstance(self.scorer, str) else self.scorer

    def check(self, prompts: Sequence[Prompt], replay: bool) -> None:
        require(not replay or self.repeats == 1, "A replay has no speed, so it takes no repeats.")
        require(replay or self.diagnose != "all", "diagnose 'all' needs a recording. Add --replay.")
        if self.find_scorer():
            answers = {prompt.id: prompt.answer for prompt in prompts if prompt.answer is not None}
            require(answers, "A scorer needs prompts with an `answer`, and none of these has one.")
            for id, answer in answers.items() if self.scorer == "number" else ():
                require(not (fault := numeric_fault(answer)), f"The answer of prompt {id!r} {fault}.")

    def identity(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        found: Any = options_of(self)
        if scorer := self.find_scorer():
            answers = digest([prompt.answer for prompt in prompts])
            name = getattr(scorer, "__name__", None)
            found["scorer"] = {"name": name, "answers": answers, **fingerprint(scorer)}
        return found


def with_likelihood(samples: Sequence[Sample], decoder: Decoder, config: EngineConfig) -> list[Sample]:
    found, source = [], LocalSource(decoder.target, config.max_length, decoder.kernel)
    with progress("Measuring likelihood", len(samples)) as update:
        for sample in samples:
            if sample.ok and sample.logprobs is None:
                sample = replace(sample, logprobs=source.logprobs(sample.prompt_ids, sample.token_ids))
            found.append(sample)
            update(len(found))
    return found


def with_scores(
    samples: Sequence[Sample], prompts: Sequence[Prompt], scorer: Scorer, tokenizer: Tokenizer
) -> list[Sample]:
    answers = {(prompt.id, prompt.turn_count - 1): prompt.answer for prompt in prompts}

    def scored(sample: Sample) -> Sample:
        answer = answers.get((sample.id, sample.turn))
        if answer is None or sample.text is None or not sample.ok:
            return sample
        score = scorer(tokenizer.reply_in(sample.prompt_ids, sample.token_ids, sample.text)["content"], answer)
        is_number = isinstance(score, numbers.Real | np.bool_) and math.isfinite(score)
        require(is_number, f"The scorer must return a finite number, and gave {score!r:.40} for prompt {sample.id!r}.")
        return replace(sample, score=float(score))

    return list(map(scored, samples))


def with_plain_twin(sample: Sample, plain: Sample) -> Sample:
    logprob = log_likelihood(plain) if sample.logprobs else None
    same = sample.token_ids == plain.token_ids
    return replace(sample, same_as_plain=same, plain_score=plain.score, plain_log_likelihood=logprob)

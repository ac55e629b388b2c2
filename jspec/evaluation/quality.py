"""What a lossy rule costs: the target's log-likelihood of each reply, and its score on the task."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jspec.common.console import progress
from jspec.common.errors import require
from jspec.data.prompt import Prompt
from jspec.decode import Decoder
from jspec.engine.config import EngineConfig
from jspec.engine.requests import Sample
from jspec.evaluation.metrics import log_likelihood
from jspec.evaluation.scorers import Scorer
from jspec.hidden_states.local import LocalSource
from jspec.models.tokenizer import Tokenizer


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


def beside_plain(sample: Sample, plain: Sample) -> Sample:
    logprob = log_likelihood(plain) if sample.logprobs else None
    same = sample.token_ids == plain.token_ids
    return replace(sample, same_as_plain=same, plain_score=plain.score, plain_log_likelihood=logprob)

import itertools

import jax
import numpy as np
import pytest
import torch
import transformers

import jspec
from jspec.core.sampling import distribution, penalise


def test_the_distribution_is_that_of_transformers():
    ours = jax.jit(
        lambda logits, context, sampling: distribution(penalise(logits, context, sampling), sampling, "loops")
    )
    rng = np.random.default_rng(0)
    for temperature, top_k, top_p, penalty in itertools.product(
        (0.3, 1.5), (0, 1, 7, 999), (1.0, 0.8, 0.01), (1.0, 1.4)
    ):
        logits, context = rng.normal(size=200).astype(np.float32) * 2, rng.integers(0, 200, 30)
        processors = [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or 200),
            transformers.TopPLogitsWarper(top_p),
        ]
        expected = transformers.LogitsProcessorList(processors)(torch.tensor(context[None]), torch.tensor(logits[None]))
        probs = ours(logits, context, jspec.Sampling(temperature, top_k, top_p, penalty))
        np.testing.assert_allclose(probs, expected.softmax(-1)[0], atol=1e-5)


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": -2},
        {"max_new_tokens": 0},
        {"stop": ""},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(jspec.JspecError, match=next(iter(bad))):
        jspec.Settings(**bad)

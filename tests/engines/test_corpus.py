"""A corpus from the real llama-server is the one that jspec writes itself."""

import os
import subprocess

import numpy as np
import pytest
import scipy.stats

import jspec
from tests.engines.running import environment, is_installed, serving
from tests.engines.test_real_engines import write_tokenizer
from tests.support.models import random_prompts, write_model
from tests.support.training import rows_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif("JSPEC_ALL_ENGINES" not in os.environ, reason="`make test-engines` runs it"),
]
LONG = [6 + index % 12 for index in range(12)] + [7] * 70  # Most of its tokens lie before the last 64.
PROMPTS = [*random_prompts(7), LONG]
SERVE = 'cd -- "$(dirname -- "$0")"; exec llama-server --offline -m target.gguf --host 127.0.0.1 --port "$PORT" "$@"'
EXACT = "-ctk", "f32", "-ctv", "f32", "--flash-attn", "off", "-t", "1"
ROOM = "--parallel", "4", "--ctx-size", "1024"  # By default its slots share one context, which they can fill.


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The target, the same in PyTorch, and a server whose own defaults would all change the text."""
    if not is_installed("llama.cpp"):
        pytest.skip("llama.cpp is not installed: `python -m tests.engines.install llama.cpp`")
    folder = tmp_path_factory.mktemp("served")
    reference = write_model(folder / "target", max_position_embeddings=256)
    write_tokenizer(folder / "target")
    convert = "convert_hf_to_gguf.py target --outtype f32 --outfile target.gguf"
    subprocess.run(convert, shell=True, cwd=folder, env=environment(), check=True, capture_output=True)
    (folder / "serve.sh").write_text(SERVE)
    defaults = "--min-p", "0.3", "--presence-penalty", "2", "--dry-multiplier", "2", "--top-k", "2"
    with serving(folder, *EXACT, *ROOM, *defaults) as port:
        yield (
            jspec.load_target(folder / "target", dtype="float32"),
            reference,
            jspec.Endpoint(f"http://127.0.0.1:{port}"),
        )


@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 2.0}, {"end_tokens": (7, 9)}, {"end_tokens": ()}, {"stop": ("b", "<user>")}]
)
def test_greedy_replies_are_jspecs_own(served, settings):
    target, _, endpoint = served

    def build(settings, **where):
        config = jspec.CorpusConfig(max_new_tokens=40, max_length=128, loop_filter=False, **settings)
        return rows_of(jspec.build_corpus(target, None, PROMPTS, config, **where))

    found = build(settings, endpoint=endpoint)
    assert found == build(settings, batch_size=4) and len(found) == len(PROMPTS)
    assert not settings or found != build({}, endpoint=endpoint)


@pytest.mark.parametrize("settings", [{"temperature": 0.8}, {"temperature": 2.0, "top_k": 12, "top_p": 0.7}])
def test_sampled_tokens_follow_the_distribution_that_was_asked_for(served, settings):
    import torch
    import transformers

    target, reference, endpoint = served
    config = jspec.CorpusConfig(max_new_tokens=1, **settings)
    corpus = jspec.build_corpus(target, None, [PROMPTS[0]] * 1000, config, endpoint=endpoint)
    counts = np.bincount([sample.token_ids[-1] for sample in corpus], minlength=target.vocab_size)
    with torch.no_grad():
        logits = reference(torch.tensor([PROMPTS[0]])).logits[:, -1] / config.temperature
    logits = transformers.TopKLogitsWarper(config.top_k or target.vocab_size)(None, logits)
    probs = transformers.TopPLogitsWarper(config.top_p)(None, logits).double().softmax(-1)[0].numpy()
    assert not counts[probs == 0].any()
    assert scipy.stats.chisquare(counts[probs > 0], 1000 * probs[probs > 0]).pvalue > 1e-3

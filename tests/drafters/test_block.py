import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import jspec
from jspec.decode import propose
from jspec.training.blocks import block_states
from jspec.training.features import compute_features
from jspec.training.packing import pack
from tests.support.blocks import SCALED, random_block_head, slow_block_logits, slow_block_states, slow_log_probs
from tests.support.decoding import ENDLESS, engine_for, greedy, likeliest_paths, paths
from tests.support.marks import slow
from tests.support.models import random_prompts

pytestmark = pytest.mark.usefixtures("one_batch_size")
HEADS = {
    "dflash": {"windows": (6, 0)},
    "dflash2": {"windows": (6,), "layers": 1, **SCALED},
    "dspark": {"block_size": 3},
}


def features_of(target, head, tokens):
    rows = pack([jspec.CorpusSample(np.array(tokens), ())], 64)
    return np.asarray(compute_features(target, rows, head.taps))[0, : len(tokens), : -target.hidden_size]


@pytest.mark.parametrize(
    ("arch", "kernel"), [*((arch, "xla") for arch in HEADS), *slow(*((arch, "pallas") for arch in HEADS))]
)
def test_every_tree_is_the_likeliest_paths_of_a_cache_free_pass(target, arch, kernel):
    head, prompts = random_block_head(target, arch, **HEADS[arch]), random_prompts(5)
    decoder = jspec.build_decoder(target, head.drafter(), depth=3, width=3, nodes=25, kernel=kernel, coupled=False)
    engine = engine_for(decoder)
    requests = [engine.submit(prompt, ENDLESS, trace=True) for prompt in prompts]
    while engine.busy:
        engine.step()
    assert max(max(request.rounds) for request in requests) > 2
    for prompt, request in zip(prompts, requests, strict=True):
        assert request.token_ids == greedy(prompt)
        text, at = prompt + request.token_ids, len(prompt)
        features = features_of(target, head, text)
        for round in request.trace:
            states = slow_block_states(head, features[:at], text[at])

            def children_of(path, states=states):
                return np.asarray(head.token_ids()), slow_log_probs(head, states[len(path) - 1], path[-1])

            assert paths(round["tokens"], round["parents"]) == likeliest_paths(text[at], children_of, decoder.shape)
            at += len(round["emitted"])


def test_dflash2_samples_from_its_candidates_whatever_the_target_cuts(target):
    head, prompts = random_block_head(target, "dflash2", **HEADS["dflash2"]), random_prompts(4)
    decoder = jspec.build_decoder(target, head.drafter(), verifier="rejection", width=2, nodes=7)
    state = jspec.prefill(decoder, jspec.start(decoder, prompts, jspec.Settings(temperature=0.7, top_k=2, top_p=0.5)))
    tree = jax.device_get(jax.jit(propose)(decoder, state)[0])
    for row, prompt in enumerate(prompts):
        states = slow_block_states(head, features_of(target, head, prompt), tree.tokens[row, 0])
        parents = set(tree.parents[row, tree.valid[row]]) - {-1}
        assert len(parents) >= 3
        for node in parents:
            wanted = np.zeros(target.vocab_size)
            log_probs = slow_log_probs(head, states[tree.depths()[row, node]], tree.tokens[row, node])
            wanted[np.asarray(head.token_ids())] = softmax(log_probs / 0.7)
            np.testing.assert_allclose(tree.draft_probs[row, node], wanted, atol=1e-4)
            assert np.count_nonzero(tree.draft_probs[row, node]) == head.config.selector_top_k


@pytest.mark.parametrize("kernel", ["xla", *slow("pallas")])
@pytest.mark.parametrize(
    "options", [{"windows": (6, 0)}, {"arch": "dflash2", **HEADS["dflash2"]}, {"arch": "dspark", "causal": True}]
)
def test_training_gives_the_logits_of_drafting_for_blocks_of_packed_samples(target, options, kernel):
    head, rng = random_block_head(target, **options), np.random.default_rng(0)
    rows = pack([jspec.CorpusSample(rng.integers(24, size=size), ((2, size),)) for size in (14, 11)], 32)
    features, roots = rng.normal(size=(1, 32, 96)).astype("f4"), np.array([[1, 2, 9, 13, 16, 24]])
    states = jax.jit(block_states, static_argnums=4)(head, rows, features, roots, kernel)
    for root, logits in zip(roots[0], np.asarray(head.logits(states))[0], strict=True):
        context = features[0, root - rows.positions[0, root] : root]
        np.testing.assert_allclose(logits, slow_block_logits(head, context, rows.tokens[0, root]), atol=2e-4)


def test_a_confidence_threshold_cuts_the_chain_before_the_first_doubtful_token(target):
    head = random_block_head(target, "dspark")
    decoder = jspec.build_decoder(target, head.drafter())
    state = jspec.prefill(decoder, jspec.start(decoder, random_prompts(8), ENDLESS))

    def chain(**options):
        decoder = jspec.build_decoder(target, head.drafter(**options), width=1, coupled=False)
        return jax.jit(propose)(decoder, state)[0]

    hidden, before = np.asarray(head.drafter().states(state.drafter)[0]), np.asarray(chain().tokens[:, :-1])
    inputs = np.concatenate([hidden, np.asarray(head.markov_head.markov_w1.weight[...])[before]], axis=-1)
    chances = expit(inputs @ np.asarray(head.confidence_head.proj.weight[0]) + head.confidence_head.proj.bias[0])
    threshold = float(np.quantile(chances, 0.3))
    expected = np.cumprod(chances >= threshold, axis=1).sum(axis=1)
    assert (np.asarray(chain(confidence_threshold=threshold).valid).sum(axis=1) - 1).tolist() == expected.tolist()
    assert len(set(expected)) > 1


def test_what_a_head_cannot_do_is_refused_before_anything_compiles(target, tmp_path):
    head = random_block_head(target)
    for drafter in (head.drafter(), jspec.MergedDrafter(jspec.NgramDrafter(), head.drafter())):
        assert jspec.build_decoder(target, drafter).shape == jspec.TreeShape(3, 4, 16, coupled=True, frontier=14)
        with pytest.raises(jspec.JspecError, match="trained to predict 3 tokens, so depth can be at most 3, not 4"):
            jspec.build_decoder(target, drafter, depth=4)
    with pytest.raises(jspec.JspecError, match="mask token 24 is outside the vocabulary"):
        random_block_head(target, mask_token=24)
    with pytest.raises(jspec.JspecError, match="needs a confidence head"):
        head.drafter(confidence_threshold=0.5)
    jspec.save_head(head, tmp_path)
    with pytest.raises(jspec.JspecError, match="a head for the drafter 'dflash', not 'eagle'"):
        jspec.build_decoder(target, "eagle", drafter_options={"draft": str(tmp_path)})
    assert (
        jspec.build_decoder(target, "ngram+head", drafter_options={"draft": str(tmp_path)}).notes["drafter"]["name"]
        == "ngram+dflash"
    )

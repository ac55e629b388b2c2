import jax
import numpy as np
import pytest

import jspec
from jspec.common.pytrees import as_pytree
from jspec.data.sample import CorpusSample
from jspec.drafters.ngram_index import CorpusIndex
from tests.support.decoding import greedy_context, row_paths


def corpus_of(*texts):
    return jspec.Corpus([CorpusSample(np.array(text, np.int32), ((0, len(text)),), "") for text in texts])


def proposal(text, shape=(3, 3, 10), corpus=None, **options):
    drafter = as_pytree(jspec.NgramDrafter(jspec.NgramConfig(**{"min_match": 1} | options), corpus=corpus))
    tokens = np.array([text[:-1]], np.int32)
    commit = jspec.Commit(tokens, np.zeros((*tokens.shape, 0)), np.array(text[-1:]), np.array([len(text) - 1]))

    @jax.jit
    def propose(drafter, commit):
        state = drafter.observe(drafter.init(jspec.StateSpec(1, 160)), commit)
        return drafter.propose(np.zeros((1, 2), np.uint32), state, jspec.TreeShape(*shape), greedy_context())[0]

    return {path[1:] for path in row_paths(propose(drafter, commit))} - {()}


TWO_MATCHES = [1, 2, 3, 4, 5, 6, 9, 3, 4, 7, 8, 9, 1, 2, 3]


def test_continuations_are_merged_into_one_tree():
    assert proposal(TWO_MATCHES) == {(4,), (4, 5), (4, 5, 6), (4, 7), (4, 7, 8)}


@pytest.mark.parametrize("options", [{"shape": (3, 1, 4)}, {"breadth": 1}, {"min_match": 2}])
def test_the_longest_match_comes_first(options):
    assert proposal(TWO_MATCHES, **options) == {(4,), (4, 5), (4, 5, 6)}


def test_among_matches_cut_to_one_length_the_latest_wins():
    assert proposal(TWO_MATCHES, max_match=1, breadth=1) == {(4,), (4, 7), (4, 7, 8)}


def test_no_match_proposes_nothing():
    assert proposal([1, 2, 3, 4]) == set()


def test_empty_matches_fill_spare_nodes_with_common_tokens():
    assert proposal([1, 5, 2, 5, 3, 5, 4], shape=(1, 1, 2), min_match=0) == {(5,)}
    assert proposal([4, 7, 5, 5, 5, 4], shape=(1, 1, 2), min_match=0) == {(7,)}
    assert proposal([4, 7, 5, 5, 5, 4], shape=(1, 2, 3), min_match=0) == {(7,), (5,)}


def test_a_short_cycle_is_continued_past_the_end_of_the_text():
    assert (1, 2, 1) in proposal([5, 1, 2, 1, 2])


def test_a_corpus_is_searched_but_not_across_its_samples():
    assert proposal([9, 1, 2], corpus=corpus_of([1, 2, 3, 4], [5, 6, 7])) == {(3,), (3, 4)}


def test_the_index_finds_the_longest_matches():
    rng = np.random.default_rng(0)
    text = rng.integers(0, 3, 300).tolist()
    index, search = (
        CorpusIndex.of(corpus_of(text), 6),
        jax.jit(lambda index, ending: index.best_matches(ending, 8, unroll=False)),
    )
    for ending in rng.integers(0, 4, (50, 6)):
        lengths = [
            max(n for n in range(min(6, end + 1) + 1) if text[end::-1][:n] == list(ending[:n])) for end in range(300)
        ]
        assert search(index, ending)[1].tolist() == sorted(lengths, reverse=True)[:8]

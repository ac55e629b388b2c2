import gc
from dataclasses import replace

import jax
import pytest

import jspec
from tests.support.decoding import ENDLESS, decoder_for, engine_for, greedy
from tests.support.models import DRAFTERS, random_prompts

PROMPTS = random_prompts(8, seed=3, longest=30)


def mixed_settings(index):
    return replace(ENDLESS, temperature=index % 2, seed=index, max_new_tokens=4 + 5 * index % 21)


def alone(name, index):
    engine = engine_for(name)
    return finish(engine, engine.submit(PROMPTS[index], mixed_settings(index), id=index))


def finish(engine, request):
    while not request.done:
        engine.step()
    return request


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("name", DRAFTERS)
def test_neighbours_slots_and_arrival_change_neither_tokens_nor_rounds(name, overlap):
    engine, requests = engine_for(name, overlap=overlap), []
    for index in [5, 5, 2, 7, 0, 1, 6, 3, 4, 2]:
        requests.append(engine.submit(PROMPTS[index], mixed_settings(index), id=index))
        if len(requests) > 3:
            engine.step()
    for request in requests:
        expected = alone(name, request.id)
        assert (finish(engine, request).token_ids, request.rounds) == (expected.token_ids, expected.rounds)


def test_acceptance_is_whole_after_speculation_was_off(target):
    decoder = jspec.build_decoder(target, jspec.ModelDrafter(target, target), depth=3, width=1, coupled=False)
    engine = engine_for(decoder, speculate_up_to=1, overlap=False, smaller_batches=())
    long = engine.submit([6, 7], replace(ENDLESS, max_new_tokens=60))
    engine.submit([8], replace(ENDLESS, max_new_tokens=22))  # For longer than the backlog.
    rounds = finish(engine, long).rounds
    plain = rounds.index(4)
    assert plain > 16 and set(rounds[:plain]) == {1} and set(rounds[plain:-1]) == {4}


def test_a_long_prompt_does_not_stall_running_rows():
    engine = engine_for("none", overlap=False)
    running = engine.submit([6], replace(ENDLESS, max_new_tokens=60))
    engine.step()
    before, long = len(running.token_ids), engine.submit([7] * 60, ENDLESS)
    while not long.token_ids:
        engine.step()
    assert len(running.token_ids) - before >= 3


def test_streamed_pieces_add_up_to_the_text_and_never_show_a_stop_string(target):
    whole, prompt = max(((target.tokenizer.decode(greedy(p)), p) for p in PROMPTS), key=lambda pair: len(set(pair[0])))
    engine = engine_for("ngram")
    pieces = list(engine.stream(engine.submit(prompt, replace(ENDLESS, stop=(whole[8:14],)))))
    assert len(pieces) > 1 and "".join(pieces) == whole.partition(whole[8:14])[0]


def test_a_bad_request_fails_alone():
    samples = engine_for("ngram").generate([[], PROMPTS[0], [999], 3.5, [2] * 64], ENDLESS)
    assert samples[1].token_ids == greedy(PROMPTS[0])
    for sample, cause in zip(samples, ["is empty", None, "outside 0 to 23", "A prompt is", "64 tokens"], strict=True):
        assert sample.ok if cause is None else cause in sample.error


def test_a_full_queue_and_an_impossible_cache_are_refused_with_the_numbers():
    engine = engine_for("none", max_queue=2)
    engine.submit([2]), engine.submit([2])
    with pytest.raises(jspec.JspecError, match="full with 2 requests"):
        engine.submit([2])
    with pytest.raises(
        jspec.JspecError, match=r"batch_size 1000000000 and max_length 64 need [\d,.]+ GB, but .* is free"
    ):
        engine_for("none", batch_size=10**9)


@pytest.mark.parametrize(
    ("smaller", "expected"), [(None, [1, 5, 20]), ((), [20]), ((8, 2, 8), [2, 8, 20]), ((4, 20, 64), [4, 20])]
)
def test_the_compiled_batch_sizes_can_be_chosen(smaller, expected):
    assert jspec.EngineConfig(batch_size=20, smaller_batches=smaller).compiled_sizes == expected


def test_an_engine_with_no_smaller_batches_keeps_its_size():
    engine = engine_for("ngram", smaller_batches=())
    assert engine.generate(PROMPTS[:1], ENDLESS)[0].token_ids == greedy(PROMPTS[0])
    assert engine.regain_memory().size == 4


def test_weights_of_another_shape_are_refused():
    with pytest.raises(jspec.JspecError, match="differs from the old"):
        engine_for("eagle").update_weights(drafter=decoder_for("eagle1").drafter)


def test_releasing_memory_frees_the_caches():
    engine = engine_for("eagle")
    engine.generate(PROMPTS, ENDLESS)
    gc.collect()
    held = sum(array.nbytes for array in jax.live_arrays())
    engine.release_memory()
    assert held - sum(array.nbytes for array in jax.live_arrays()) > 2 * 3 * 2 * 192 * 16 * 4


def test_statistics():
    engine = engine_for("ngram")
    requests = [engine.submit(prompt, ENDLESS) for prompt in PROMPTS]
    stats = [finish(engine, request).stats() for request in requests]
    assert stats[0].queue_seconds < stats[-1].queue_seconds < stats[-1].first_token_seconds
    assert stats[0].acceptance_length == 23 / len(requests[0].rounds)
    assert engine.stats.acceptance_length == 8 * 23 / sum(len(request.rounds) for request in requests)
    assert engine.stats.latency()["seconds_per_token"]["median"] > 0


@pytest.mark.parametrize("name", DRAFTERS)
def test_a_shared_prefix_is_read_once_and_changes_nothing(name):
    prefix = list(range(5, 18))
    prompts = [prefix + PROMPTS[0][:3], PROMPTS[1][:4], prefix, prefix[:7], prefix + PROMPTS[2][:2]]
    settings = [mixed_settings(index) for index in range(len(prompts))]
    apart, engine = engine_for(name, share_prefixes=False), engine_for(name)
    assert engine.generate(prompts, settings) == apart.generate(prompts, settings)
    assert (apart.stats.shared_tokens, apart.stats.read_tokens) == (0, sum(map(len, prompts)))
    assert apart.stats.read_tokens - engine.stats.read_tokens == engine.stats.shared_tokens == 12 + 6 + 12

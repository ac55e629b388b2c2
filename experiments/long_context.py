"""A head's acceptance length by the length of the context, with and without a window: long_context.py [TARGET HEAD]

Each prompt is the start of a long text and a model-written question about it. The texts are parts of Python's own
reference, which comes with the interpreter. The target reads each once: at every length it replies greedily, and then
forgets the question and the reply. The head is replayed against those replies.
"""

import sys
from pydoc_data.topics import topics

import jax
import numpy as np
from tabulate import tabulate

import jspec
from jspec.evaluation.conversations import converse
from jspec.evaluation.replay import replaying

LENGTHS, CHUNK, NEW_TOKENS = (1024, 2048, 4096, 7936), 64, 48
REACHES = [None, (2048, 0), (256, 0)]  # A window, and the first tokens that are kept.
TEXTS = [topics[name] for name in ("compound", "specialnames", "types")]
QUESTIONS = [
    "Summarise this text for a beginner.",
    "Explain the last paragraph in your own words, with an example.",
    "What mistakes might a programmer make with what this text describes?",
    "Write two quiz questions about this text, with their answers.",
]

target = jspec.load_target(*sys.argv[1:2])
head = jspec.load_head(sys.argv[2] if len(sys.argv) > 2 else "shipped", target)
decoder, rows = jspec.build_decoder(target, head.drafter(), coupled=False), len(TEXTS)
lengths = [length for length in LENGTHS if length < target.max_positions] or [target.max_positions // 2]
max_length = lengths[-1] + CHUNK + NEW_TOKENS


@jax.jit(donate_argnames="cache")
def run(decoder, tokens, cache):
    """The features of `tokens`, the token that follows them, and the cache with them."""
    positions, mask = cache.length[:, None] + np.arange(tokens.shape[1]), jspec.causal_mask(*tokens.shape)
    hidden, features, cache = decoder.target(tokens, positions, mask, cache, decoder.taps)
    return features, decoder.target.logits(hidden[:, -1:]).argmax(-1), cache.advance(tokens.shape[1])


def prompt_ids(text, question, length):
    """`length` tokens of the text, and a chunk that ends with the question and the start of the model's turn."""
    ids, ending = (target.tokenizer.encode_chat(f"{body}\n\n{question}") for body in (" ".join(text.split()), ""))
    tail = next(size for size in range(1, CHUNK) if ids[-size - 1] != ending[-size - 1] or size == CHUNK - 1)
    assert len(ids) >= length + CHUNK
    return ids[: length + CHUNK - tail] + ids[-tail:]


tokens = np.zeros((rows, max_length), np.int32)
features = np.zeros((rows, max_length, len(decoder.taps) * target.hidden_size), np.float32)
cache, read, recorded = target.init_cache(decoder.spec(rows, max_length)), 0, []
for length in lengths:
    for question in QUESTIONS:
        end = length + CHUNK
        tokens[:, :end] = [prompt_ids(text, question, length) for text in TEXTS]
        cache = cache.replace(length=np.full(rows, read, np.int32))
        for start in range(read, end, CHUNK):
            features[:, start : start + CHUNK], token, cache = run(decoder, tokens[:, start : start + CHUNK], cache)
        for at in range(end, end + NEW_TOKENS):
            tokens[:, at] = token[:, 0]
            features[:, at : at + 1], token, cache = run(decoder, tokens[:, at : at + 1], cache)
        read, last = length, end + NEW_TOKENS
        recorded += [(length, tokens[row, :last].tolist(), features[row, : last - 1].copy()) for row in range(rows)]
    print(f"Recorded the replies after {length} tokens.", file=sys.stderr, flush=True)

prompts = [jspec.Prompt(index, prompt_ids=tuple(ids[:-NEW_TOKENS])) for index, (_, ids, _) in enumerate(recorded)]
config = jspec.EngineConfig(batch_size=1, max_length=max_length, prefill_chunk=4 * CHUNK)
settings, table, counts = jspec.Settings(max_new_tokens=NEW_TOKENS), [], {}
length_of = np.array([length for length, *_ in recorded])
for reach in REACHES:
    limited = jspec.build_decoder(target, head.within(*reach or (0,)).drafter(), coupled=False)
    engine = jspec.Engine(replaying(limited, lambda key: recorded[int(key[0])][1:]), config)
    samples = sorted((sample for sample, _ in converse(engine, prompts, settings, {})), key=lambda sample: sample.id)
    counts[reach] = np.array([(sum(sample.rounds), len(sample.rounds)) for sample in samples])
    figures = [np.divide(*counts[reach][length_of == length].sum(axis=0)) for length in lengths]
    table.append([*(reach or ("none", "")), *figures])
    if reach:  # A paired bootstrap over the replies that the window can change.
        beyond = np.flatnonzero(length_of >= min(2 * reach[0], lengths[-1]))
        draws = np.vstack([beyond, np.random.default_rng(0).choice(beyond, (10_000, len(beyond)))])
        ours, theirs = (np.divide(*counts[one][draws].sum(axis=1).T) for one in (reach, None))
        gains = ours / theirs - 1
        low, high = np.quantile(gains[1:], (0.025, 0.975))
        interval = f"{gains[0]:+.1%} (95% interval {low:+.1%} to {high:+.1%})"
        print(f"A window of {reach[0]}, in {len(beyond)} replies at twice that or more: {interval}", flush=True)
print(tabulate(table, ["Window", "Keep first", *lengths], "github", floatfmt=".2f"))
print(f"Each figure is over {len(prompts) // len(lengths)} replies of up to {NEW_TOKENS} tokens.")

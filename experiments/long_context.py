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
REACHES = [None, (256, 0), (512, 0), (1024, 0), (1024, 4), (2048, 0)]  # A window, and the first tokens that are kept.
TEXTS = [topics[name] for name in ("compound", "specialnames", "types")]
QUESTIONS = ["Summarise this text for a beginner.", "Explain the last paragraph in your own words, with an example."]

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
settings, table = jspec.Settings(max_new_tokens=NEW_TOKENS), []
for reach in (one for one in REACHES if one is None or one[0] < max_length):
    limited = jspec.build_decoder(target, (head.within(*reach) if reach else head).drafter(), coupled=False)
    engine = jspec.Engine(replaying(limited, lambda key: recorded[int(key[0])][1:]), config)
    rounds = {length: [] for length in lengths}
    for sample, _ in converse(engine, prompts, settings, {}):
        rounds[recorded[sample.id][0]] += sample.rounds
    table.append([*(reach or ("none", "")), *map(np.mean, rounds.values())])
print(tabulate(table, ["Window", "Keep first", *lengths], "github", floatfmt=".2f"))
print(f"Each figure is over {len(prompts) // len(lengths)} replies of up to {NEW_TOKENS} tokens.")
for length, ids, _ in recorded[:: rows * len(QUESTIONS)]:
    print(f"A reply after {length} tokens: {target.tokenizer.decode(ids[-NEW_TOKENS:])!r}")

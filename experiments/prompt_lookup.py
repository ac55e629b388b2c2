"""`ngram` with 11 nodes against transformers' prompt lookup with 10 tokens, on every Spec-Bench prompt.

Greedy text is the same for both, so transformers' own candidate generator is walked along the recorded outputs.
"""

from dataclasses import replace

import torch
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator

import jspec


def with_lookup_rounds(sample, match_size):
    text, rounds = sample.prompt_ids + sample.token_ids, []
    lookup = PromptLookupCandidateGenerator(
        num_output_tokens=10, max_matching_ngram_size=match_size, max_length=len(text) + 16
    )
    ids, length = torch.tensor([text]), len(sample.prompt_ids) + 1
    while length < len(text):
        proposed = lookup.get_candidates(ids[:, :length])[0][0, length:].tolist()
        right = [ours == theirs for ours, theirs in zip(proposed, text[length:], strict=False)]
        rounds.append(min([*right, False].index(False) + 1, len(text) - length))
        length += rounds[-1]
    return replace(sample, rounds=rounds)


decoder = jspec.build_decoder(jspec.load_target(), "ngram", depth=10, width=4, nodes=11)
ours = jspec.evaluate(decoder, "spec-bench", config=jspec.EngineConfig(batch_size=32), replay=True)
print(f"ngram, 11 nodes: {ours.acceptance_length:.3f}")
for match_size, note in ((2, "its default"), (12, "as in ngram")):
    theirs = replace(ours, samples=[with_lookup_rounds(sample, match_size) for sample in ours.samples])
    low, high = ours.minus(theirs).interval
    print(
        f"prompt lookup, 10 tokens, matches of up to {match_size} ({note}): {theirs.acceptance_length:.3f}; "
        f"ngram leads by {ours.acceptance_length / theirs.acceptance_length - 1:.1%} ({low:.3f} to {high:.3f} tokens)"
    )

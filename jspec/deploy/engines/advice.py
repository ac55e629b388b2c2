"""How to train a head without each feature that an engine may lack."""

# Any other feature comes only from another tool's head, by --init.
_OPTIONS = {
    "norm_before_residual": "without --arch.norm-before-residual",
    "norm_before_fc": "without --arch.norm-before-fc",
    "fc_norm": "without --arch.fc-norm",
    "norm_output": "without --arch.norm-output",
    "norm_logits=False": "without --arch.no-norm-logits",
    "several layers": "with --arch.layers 1",
    "bias in fc": "with --arch.no-bias",
    "fc with no bias": "without --arch.no-bias",
    "head size": "with --arch eagle3",
    "sliding window": "without --arch.windows",
    "window that is not causal": "without --arch.windows",
    "input_embedding_scale": "without --arch.input-embedding-scale",
    "output_multiplier": "without --arch.output-multiplier",
    "final_logit_softcapping": "without --arch.final-logit-softcapping",
    "last layer that slides": "with full_attention last in --arch.layer-types",
    "windows of several sizes": "with one size in --arch.windows",
    "mix of sliding and full layers": "with one size for every layer in --arch.windows",
    "causal full layers": "without --arch.causal",
    "shift with no Markov head": "with --arch dspark, or without --arch.shifted",
    "confidence head with no Markov head": "with --arch.markov-rank 256",
    "Markov or confidence head with no shift": "with --arch.shifted",
    "reduced vocabulary": "with --draft-vocab {vocab_size}",
    "own output rows": "without --arch.own-lm-head",
}


def advice_on(feature: str, vocab_size: int) -> str:
    return f"Train {_OPTIONS.get(feature, 'a new head, without --init').format(vocab_size=vocab_size)}."

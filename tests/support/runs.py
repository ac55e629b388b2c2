"""Results that are drawn at random, for tests of what is made from results."""

import numpy as np

import jspec

GROUPS = ("writing", "qa", "rag")


def simulated(cell, chances, rng=None, *, weights="w", lossless=True, prompts="set", rounds=12, prompt_ids=()):
    """Prompt i accepts each of up to four levels with `chances[i]`."""
    rng, samples = rng or np.random.default_rng(0), []
    for id, chance in enumerate(chances):
        counts = np.minimum(rng.geometric(1 - chance, rounds), 5).tolist()
        tokens = list(range(300, 301 + sum(counts)))
        samples.append(jspec.Sample(id, 0, GROUPS[id % 3], [*prompt_ids, id], tokens, None, "length", counts))
    manifest = {
        "target": {"name": "tiny"},
        "drafter": {"name": cell["drafter"], "weights": weights},
        "verifier": {"name": cell.get("verifier", "match"), "lossless": lossless},
        "tree": {"depth": 4, "width": 4, "nodes": cell.get("nodes", 16)},
        "settings": {"seed": cell.get("seed", 0), "temperature": cell.get("temperature", 0.0)},
        "prompts": {"count": len(samples), "digest": f"{prompts}{len(samples)}"},
        "options": {"prompts": prompts, "depth": None, "width": None, "nodes": cell.get("nodes")},
        "dtype": "float32",
        "device": "cpu",
        "in_training_corpus": [],
    }
    return jspec.Results(samples, manifest, cell=cell)

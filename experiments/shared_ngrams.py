"""What the shared store adds to `ngram`, on groups of rollouts at temperature 1. It replays."""

import argparse

import jspec
from jspec.evaluation.tables import Table
from jspec.models.hub import DEFAULT_TARGET

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default=DEFAULT_TARGET)
parser.add_argument("--prompts", default="builtin")
parser.add_argument("--subset", type=int, default=6)
parser.add_argument("--samples", type=int, default=8)
parser.add_argument("--max-new-tokens", type=int, default=192)
parser.add_argument("--batch-size", type=int, default=8)
args = parser.parse_args()

target, prompts = jspec.load_target(args.target, layers=False), jspec.load_prompts(args.prompts, subset=args.subset)
settings = jspec.Settings(temperature=1, max_new_tokens=args.max_new_tokens)
config = jspec.EngineConfig(args.batch_size, smaller_batches=())
methods = {"ngram": {}, "not coupled": {"coupled": False}, "shared": {"drafter_options": {"shared_tokens": 262_144}}}
lengths = {}
for name, options in methods.items():
    decoder = jspec.build_decoder(target, "ngram", **options)
    results = jspec.evaluate(decoder, prompts, settings, config, replay=True, diagnose="off", samples=args.samples)
    lengths[name] = results.acceptance_length
shared = lengths.pop("shared")
rows = [[name, length, shared, f"{shared / length - 1:+.1%}"] for name, length in lengths.items()]
Table(f"Groups of {args.samples}", ["rival", "acceptance length", "with the store", "gain"], rows).print()

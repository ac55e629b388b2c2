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
runs, rows = {}, []
for name, options in methods.items():
    decoder = jspec.build_decoder(target, "ngram", **options)
    runs[name] = jspec.evaluate(decoder, prompts, settings, config, replay=True, diagnose="off", samples=args.samples)
shared = runs.pop("shared")
for name, rival in runs.items():
    length, more = rival.acceptance_length, shared.minus(rival)
    interval = more.interval and "{:+.1%} to {:+.1%}".format(*(end / length for end in more.interval))
    rows.append([name, length, shared.acceptance_length, f"{more.value / length:+.1%}", interval])
columns = ["rival", "acceptance length", "with the store", "gain", "95% interval"]
Table(f"Groups of {args.samples}", columns, rows).print()

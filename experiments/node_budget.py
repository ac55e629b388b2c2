"""Acceptance with one budget of nodes for the batch, against equal trees that verify as many. It replays."""

import argparse
from collections import defaultdict

import numpy as np

import jspec
from jspec.evaluation.tables import Table
from jspec.models.hub import DEFAULT_TARGET

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--target", default=DEFAULT_TARGET)
parser.add_argument("--draft", help="A head. The default is the one that ships.")
parser.add_argument("--prompts", default="builtin")
parser.add_argument("--subset", type=int)
parser.add_argument("--max-new-tokens", type=int, default=96)
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--budgets", type=int, nargs="+", default=[16, 24])
parser.add_argument("--equal", type=int, nargs="+", default=[2, 3, 4], help="Equal trees to interpolate between.")
args = parser.parse_args()

target, prompts = jspec.load_target(args.target, layers=False), jspec.load_prompts(args.prompts, subset=args.subset)
drafter = jspec.build_decoder(target, "head", drafter_options={"draft": args.draft}).drafter
settings = jspec.Settings(max_new_tokens=args.max_new_tokens)
config = jspec.EngineConfig(args.batch_size, rounds_per_call=1, overlap=False, smaller_batches=())


def measure(nodes, budget=None):
    """For each draw of prompts: acceptance length, and the verified nodes for each round and for each token."""
    depth, width = min(nodes - 1, 8), min(nodes - 1, 4)
    decoder = jspec.build_decoder(target, drafter, depth=depth, width=width, nodes=nodes, node_budget=budget)
    totals = defaultdict(lambda: np.zeros(3))
    for sample in jspec.evaluate(decoder, prompts, settings, config, replay=True, diagnose="off").samples:
        totals[sample.id] += sum(sample.rounds), len(sample.rounds), sum(sample.nodes or ())
    tokens, rounds, verified = np.array([*totals.values()])[draws].sum(axis=1).T
    return np.column_stack([tokens / rounds, verified / rounds, verified / tokens])


def gain(ours, cost):
    """Over equal trees of the same `cost`, with a paired 95% bootstrap interval."""
    pairs = zip(ours[:, cost], equal, strict=True)
    rival = [np.interp(spent, trees[:, cost], trees[:, 0], np.nan, np.nan) for spent, trees in pairs]
    gains = ours[:, 0] / rival - 1
    if np.isnan(gains).mean() > 0.01 or np.isnan(gains[0]):
        return "outside --equal"
    return "{:+.1%} ({:+.1%} to {:+.1%})".format(gains[0], *np.nanpercentile(gains[1:], [2.5, 97.5]))


# The first draw is the prompts themselves.
draws = np.vstack([np.arange(len(prompts)), np.random.default_rng(0).integers(len(prompts), size=(2000, len(prompts)))])
sizes = sorted(args.equal)
equal = np.stack([np.ones((len(draws), 3)), *map(measure, sizes)], axis=1)  # Plain decoding is the tree of one node.
rows = [[f"{nodes} nodes each", *row, None, None] for nodes, row in zip(sizes, equal[0, 1:].tolist(), strict=True)]
for budget in args.budgets:
    ours = measure(16, budget)
    rows.append([f"budget of {budget}", *ours[0].tolist(), gain(ours, 1), gain(ours, 2)])
columns = ["acceptance length", "nodes per round", "nodes per token", "gain, equal per round", "gain, equal in all"]
Table(f"Batches of {args.batch_size}", ["trees", *columns], rows).print()

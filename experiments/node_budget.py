"""Acceptance with one budget of nodes for the batch, against equal trees that verify as many. It replays."""

import argparse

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
    """Acceptance length, and the verified nodes for each round and for each token."""
    depth, width = min(nodes - 1, 8), min(nodes - 1, 4)
    decoder = jspec.build_decoder(target, drafter, depth=depth, width=width, nodes=nodes, node_budget=budget)
    summary = jspec.evaluate(decoder, prompts, settings, config, replay=True, diagnose="off").summary
    length, verified = summary["acceptance_length"], summary["nodes_per_round"]
    return [length, verified, verified / length]


sizes = sorted(args.equal)
equal = np.array([measure(nodes) for nodes in sizes])
rows = [[f"{nodes} nodes each", *row, None, None] for nodes, row in zip(sizes, equal.tolist(), strict=True)]
for budget in args.budgets:
    row = measure(16, budget)
    rivals = [np.interp(row[cost], equal[:, cost], equal[:, 0], np.nan, np.nan) for cost in (1, 2)]
    gains = ["outside --equal" if np.isnan(rival) else f"{row[0] / rival - 1:+.1%}" for rival in rivals]
    rows.append([f"budget of {budget}", *row, *gains])
columns = ["acceptance length", "nodes per round", "nodes per token", "gain, equal per round", "gain, equal in all"]
Table(f"Batches of {args.batch_size}", ["trees", *columns], rows).print()

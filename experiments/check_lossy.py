"""Check the tables of lossy.toml without jspec: python experiments/check_lossy.py RUN

Each figure is worked out again from a cell's samples.jsonl. The log-likelihood comes from transformers, and the score
from the last number in the text.
"""

import csv
import json
import re
import sys
from collections import defaultdict
from fractions import Fraction
from pathlib import Path
from statistics import mean

import torch
import transformers


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def likelihood(sample):
    prompt, output = sample["prompt_ids"], sample["token_ids"]
    logits = model(torch.tensor([prompt + output[:-1]]), logits_to_keep=len(output)).logits[0]
    return -torch.nn.functional.cross_entropy(logits, torch.tensor(output)).item()


def is_right(sample):
    numbers = re.findall(r"(?:(?<![\w)])-)?\d+(?:[./]\d+)?", sample["text"].replace(",", ""))
    return bool(numbers) and Fraction(numbers[-1]) == answers[sample["id"]]


def published(table, settings):
    with (run / f"tables/{table}.csv").open() as file:
        rows = list(csv.DictReader(file))
    [row] = [row for row in rows if all(row[key] == str(value) for key, value in settings if key in row)]
    return float(row["value"])


run = Path(sys.argv[1])
answers = [float(row["answer"]) for row in lines_of(Path(__file__).with_name("sums.jsonl"))]
model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
torch.set_grad_enabled(False)

rows = defaultdict(list)  # A table's row takes its seeds together.
for cell in json.loads((run / "experiment.json").read_text())["cells"]:
    settings = tuple((key, value) for key, value in cell["settings"].items() if key != "seed")
    rows[settings] += lines_of(run / cell["folder"] / "samples.jsonl")

worst = 0.0
for settings, samples in rows.items():
    figures = {
        "paper": mean(count for sample in samples for count in sample["rounds"]),
        "paper_per_sample": mean(mean(sample["rounds"]) for sample in samples if sample["rounds"]),
        "paper_likelihood": mean(map(likelihood, samples)),
        "paper_score": mean(map(is_right, samples)),
    }
    for table, figure in figures.items():
        theirs = published(table, settings)
        worst = max(worst, abs(figure - theirs))
        print(f"{dict(settings)}: {table} has {theirs:.5f}, and the samples give {figure:.5f}", flush=True)
print(f"The largest difference is {worst:.1e}.")
sys.exit(worst > 1e-3)

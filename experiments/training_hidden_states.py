"""Train and measure a head for SmolLM3-3B from transformers' hidden states, at a size that only proves the path.

    python -m experiments.training_hidden_states runs/smollm3

It needs PyTorch, and the model takes 6 GB. The prompts and replies are model-written, and not by the target.
"""

import sys
from pathlib import Path

from jspec.cli import main
from jspec.storage.files import write_lines

TARGET = "--target HuggingFaceTB/SmolLM3-3B --dtype bfloat16 --thinking False"
SOURCE = "--hidden-states transformers"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima"}
UNSEEN = "Spain"


def question(country):
    return {"role": "user", "content": f"What is the capital of {country}?"}


def reply(country, city):
    text = f"The capital of {country} is {city}. It is the largest city in the country and the seat of its government."
    return {"role": "assistant", "content": text}


def run(line, *paths):
    """Each {} in `line` stands for one of `paths`, which may hold spaces."""
    left = iter(paths)
    arguments = [str(next(left)) if word == "{}" else word for word in line.split()]
    print("jspec", *arguments, flush=True)
    if status := main(arguments):
        sys.exit(status)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    chats, prompts, corpus, head = (out / name for name in ("chats.jsonl", "prompts.jsonl", "corpus", "head"))
    write_lines(chats, ({"messages": [question(name), reply(name, city)]} for name, city in CAPITALS.items()))
    write_lines(prompts, [{"messages": [question(UNSEEN)]}])
    run(f"corpus {TARGET} --prompts {{}} --keep-replies --out {{}}", chats, corpus)
    sizes = "--steps 4 --batch-tokens 256 --row-length 256 --unroll 2 --optimizer adamw --learning-rate 2e-4"
    run(f"train {TARGET} {SOURCE} --corpus {{}} {sizes} --out {{}}", corpus, head)
    measure = "--drafter head --draft {} --prompts {} --max-new-tokens 12 --replay --recordings {} --out {}"
    run(f"bench {TARGET} {SOURCE} {measure}", head, prompts, out / "recordings", out / "bench")
    run("export {} --format speculators --out {}", head, out / "export")

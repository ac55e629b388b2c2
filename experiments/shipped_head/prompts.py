"""Write the shipped head's training prompts. jspec/heads/shipped/README.md says where the three inputs come from."""

import bz2
import random
import re
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import mwparserfromhell
import tyro

from jspec.data.prompts import load_prompts
from jspec.storage.files import write_lines

FROM_FILE = {
    "gsm8k-train": 1400, "gpteacher-toolformer": 1200, "gpteacher-roleplay": 700, "self-instruct": 426,
    "arena-hard": 483,
}  # fmt: skip
FROM_TEMPLATES = {
    "writing": 750, "explaining": 750, "facts": 700, "code": 550, "summaries": 500, "passages": 500,
    "translation": 900,
}  # fmt: skip
FOLLOWED_UP = 0.08


def wikipedia(dump: Path) -> tuple[list[list[str]], list[str]]:
    """Each article's paragraphs of prose, and the titles that the articles link to."""
    articles, titles = [], set()
    for element in ElementTree.fromstring(bz2.decompress(dump.read_bytes())).iterfind(".//{*}text"):
        page = mwparserfromhell.parse(re.sub(r"<ref[^>]*/>|<ref.*?</ref>", "", element.text or "", flags=re.DOTALL))
        titles |= {str(link.title) for link in page.ifilter_wikilinks()}
        lines = [" ".join(line.split()) for line in page.strip_code().splitlines()]
        articles.append([line for line in lines if 200 < len(line) < 1200 and "|" not in line and line.endswith(".")])
    topics = sorted(title for title in titles if re.fullmatch(r"[A-Za-z ]{4,30}", title))
    return [article for article in articles if len(article) >= 8], topics


def main(general: Path, wikipedia_dump: Path, german_quotations: Path, out: Path, /) -> None:
    rng, templates = random.Random(0), tomllib.loads(Path(__file__).with_name("templates.toml").read_text())
    articles, topics = wikipedia(wikipedia_dump)
    quotations = (" ".join(entry.split("--")[0].split()) for entry in german_quotations.read_text().split("\n%\n"))
    lists = templates["lists"] | {"topic": topics, "german": [text for text in quotations if 60 < len(text) < 240]}

    def fill(template: str) -> str:
        article = rng.choice(articles)
        start = rng.randrange(len(article) - 5)
        passage = "\n".join(article[start : start + rng.choice([1, 1, 2, 2, 3, 5])])[:2900]
        names = re.findall(r"(?<=[a-z] )[A-Z][a-z]+(?: [A-Z][a-z]+)*", passage) or ["this"]
        choices = lists | {"passage": [passage], "subject": names, "sentence": [passage.split(". ")[0] + "."]}
        return re.sub(r"\{(\w+)\}", lambda field: rng.choice(choices[field[1]]), template)

    public, first_turns = load_prompts(general), {}
    for category, count in FROM_FILE.items():
        texts = [prompt.turns[0] for prompt in public if prompt.category == category]
        first_turns |= dict.fromkeys(rng.sample(texts, min(count, len(texts))), category)
    for category, count in FROM_TEMPLATES.items():
        first_turns |= {fill(rng.choice(templates["requests"][category])): category for _ in range(count)}
    rows = []
    for text, category in first_turns.items():
        turns = [text, rng.choice(lists["follow_up"])] if len(text) < 400 and rng.random() < FOLLOWED_UP else [text]
        rows.append({"question_id": len(rows), "category": category, "turns": turns})
    write_lines(out, rows)


if __name__ == "__main__":
    tyro.cli(main)

"""Training prompts for the shipped head. jspec/heads/shipped/README.md says where the sources come from."""

import bz2
import random
import re
import tomllib
from collections.abc import Container
from pathlib import Path
from xml.etree import ElementTree

from jspec.data.prompts import load_prompts
from jspec.data.sample import prompt_digest

# How many prompts of each category are drawn. A corpus takes a random part of them.
SHORT = {
    "gsm8k-train": 1100, "gpteacher-toolformer": 400, "gpteacher-roleplay": 600, "self-instruct": 426,
    "arena-hard": 483, "writing": 1800, "explaining": 1800, "facts": 3600, "code": 500, "translation": 2200,
}  # fmt: skip
LONG = {"summaries": 700, "news": 900, "passages": 1400}
# What stage 3 adds or changes.
MORE_SHORT = {
    "gsm8k-train": 2400, "gpteacher-roleplay": 900, "facts": 1500, "translation": 900, "advice": 900, "letters": 1100,
    "personas": 600, "science": 1000, "puzzles": 900, "programs": 600, "questions": 2200, "debates": 1200,
}  # fmt: skip
MORE_LONG = {"summaries": 300, "news": 300, "passages": 1000, "reports": 200, "documents": 500, "stories": 2600}
_LONGEST_PASSAGE = 4200  # Characters.


def wikipedia(dump: Path) -> tuple[list[list[str]], list[str]]:
    """Each article's paragraphs of prose, and the titles that the articles link to."""
    import mwparserfromhell  # Only drawing prompts needs it.

    articles, titles = [], set()
    for element in ElementTree.fromstring(bz2.decompress(dump.read_bytes())).iterfind(".//{*}text"):
        page = mwparserfromhell.parse(re.sub(r"<ref[^>]*/>|<ref.*?</ref>", "", element.text or "", flags=re.DOTALL))
        titles |= {str(link.title) for link in page.ifilter_wikilinks()}
        lines = [" ".join(line.split()) for line in page.strip_code().splitlines()]
        articles.append([line for line in lines if 200 < len(line) < 1200 and "|" not in line and line.endswith(".")])
    topics = sorted(title for title in titles if re.fullmatch(r"[A-Za-z ]{4,30}", title))
    return [article for article in articles if len(article) >= 8], topics


def nltk_lists(corpora: Path) -> dict[str, list[str]]:
    """News stories, questions and German sentences, from three of NLTK's corpora."""
    reports = "\n\n".join((corpora / "abc" / name).read_text("latin-1") for name in ("rural.txt", "science.txt"))
    stories = (" ".join(story.split("\n", 1)[-1].split()) for story in re.split(r"\n\s*\n", reports))
    questions = (corpora / "qc" / "train.txt").read_text("latin-1").splitlines()
    debates = "\n".join(path.read_text() for path in sorted((corpora / "europarl_raw" / "german").iterdir()))
    return {
        "story": [story[:_LONGEST_PASSAGE].rpartition(". ")[0] + "." for story in stories if len(story) > 900],
        "question": [_as_typed(line.partition(" ")[2]) for line in questions],
        "speech": [_as_typed(line) for line in debates.splitlines() if 60 < len(line) < 280],
    }


def _as_typed(tokenised: str) -> str:
    return re.sub(r" (?=[,.;:?!)']|n't)|(?<=\() ", "", tokenised.replace("`` ", '"').replace(" ''", '"')).strip()


def draw_prompts(sources: Path, counts: dict[str, int], stage: int, seen: Container[str]) -> list[dict]:
    """Rows of a prompt file, without those whose digest is in `seen`."""
    rng, templates, followed_up = random.Random(stage), _templates("templates.toml"), 0.05
    if stage == 3:
        more, followed_up = _templates("more_templates.toml"), 0.25
        templates = {table: templates[table] | more[table] for table in templates}
        templates["lists"] |= nltk_lists(sources / "nltk")
    articles, topics = wikipedia(sources / "wikipedia.bz2")
    news = [story.strip() for story in (sources / "news.txt").read_text().splitlines()]
    quotations = (" ".join(entry.split("--")[0].split()) for entry in (sources / "zitate").read_text().split("\n%\n"))
    lists = templates["lists"] | {
        "topic": topics,
        "name": [topic for topic in topics if topic.istitle()],
        "year": [str(year) for year in range(1900, 2021)],
        "small": [str(number) for number in range(2, 20)],
        "number": [str(number) for number in range(20, 1000)],
        "german": [text for text in quotations if 60 < len(text) < 280],
    }

    def fill(template: str) -> str:
        article = rng.choices(articles, map(len, articles))[0]
        start = rng.randrange(len(article) - 4)
        passage = "\n".join(article[start : start + rng.choice([1, 2, 3, 4, 5, 7])])[:_LONGEST_PASSAGE]
        names = re.findall(r"(?<=[a-z] )[A-Z][a-z]+(?: [A-Z][a-z]+)*", passage) or ["this"]
        stories = " ".join(rng.sample(news, rng.choice([1, 1, 1, 2, 3])))[:_LONGEST_PASSAGE]
        sentence = passage.split(". ")[0] + "."
        choices = lists | {"passage": [passage], "subject": names, "sentence": [sentence], "news": [stories]}
        return re.sub(r"\{(\w+)\}", lambda field: rng.choice(choices[field[1]]), template)

    public, first_turns = load_prompts(sources / "general.jsonl"), {}
    for category, count in counts.items():
        if category in templates["requests"]:
            texts = [fill(rng.choice(templates["requests"][category])) for _ in range(count)]
        else:
            texts = [prompt.turns[0] for prompt in public if prompt.category == category]
            texts = rng.sample(texts, min(count, len(texts)))
        if category in ("facts", "questions"):  # People often type these as they would into a search box.
            texts = [rng.choice([text, text.lower(), text.capitalize()]) for text in texts]
        first_turns |= {text: category for text in texts if prompt_digest(text) not in seen}
    rows = []
    for text, category in first_turns.items():
        turns = [text, rng.choice(lists["follow_up"])] if len(text) < 400 and rng.random() < followed_up else [text]
        rows.append({"question_id": len(rows), "category": category, "turns": turns})
    return rows


def _templates(name: str) -> dict[str, dict[str, list[str]]]:
    return tomllib.loads(Path(__file__).with_name(name).read_text())

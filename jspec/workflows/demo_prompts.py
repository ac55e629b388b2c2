"""Model-written prompts for the demo's corpus. Replying to them takes less time than letting the target ask too."""

import itertools

_TEMPLATES = (
    "Explain {} in simple words.",
    "What should a beginner know about {}?",
    "Write a short story about {}.",
    "Give me some tips on {}.",
    "Why do people care about {}?",
    "Write a friendly email to a colleague about {}.",
    "What are the advantages and disadvantages of {}?",
    "Write a Python function that would help with {}.",
    "Make up an arithmetic problem about {}, and solve it step by step.",
    "Describe the history of {}.",
)
_TOPICS = (
    "knitting", "earthquakes", "reading a file", "planning a holiday", "the human heart", "saving money",
    "learning Spanish", "electric cars", "baking bread", "ancient Rome", "job interviews", "computer networks",
    "getting enough sleep", "jazz music", "volcanoes", "running a small shop", "chess", "space travel", "pets",
    "public speaking", "counting words", "renewable energy", "photography", "voting", "swimming", "rivers",
    "buying a bicycle", "machine learning", "friendship", "museums", "the weather",
)  # fmt: skip


def training_prompts(count: int) -> list[str]:
    """Up to `count` different ones, with templates and topics evenly mixed."""
    # The two lengths share no factor, so cycling through both gives every pair.
    pairs = zip(itertools.cycle(_TEMPLATES), itertools.cycle(_TOPICS))
    most = len(_TEMPLATES) * len(_TOPICS)
    return [template.format(topic) for template, topic in itertools.islice(pairs, min(count, most))]

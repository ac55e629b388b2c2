"""Find out whether a head disappoints because its files are misread: replay it under each of the usual readings."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from tabulate import tabulate

from jspec.build import build_decoder
from jspec.common.console import progress, say
from jspec.common.errors import JspecError, require
from jspec.core.sequences import check_prompt
from jspec.core.settings import Settings
from jspec.data.encoding import PromptLike, encode
from jspec.data.prompts import load_prompts
from jspec.drafters.ngram import NgramDrafter
from jspec.engine.requests import Sample
from jspec.evaluation.estimates import LENGTH, Estimate, Units
from jspec.evaluation.misreadings_replay import Prompts, Replays
from jspec.heads.files import load_head
from jspec.heads.head import Head
from jspec.heads.mtp import MtpConfig, load_own_mtp
from jspec.heads.variants import Variant, changed, variants_of
from jspec.models.checkpoint import loaded
from jspec.models.origin import Origin
from jspec.models.outline import Outline
from jspec.models.tokenizer import Tokenizer
from jspec.storage.files import PathLike
from pallas_kernels.common import round_up

FEWEST_PROMPTS, NEW_TOKENS = 4, 96
FIRST_PROMPTS, FIRST_TOKENS = 20, 24  # Every reading is tried on this much of the text.
FINALISTS = 3  # Those that gain most there are tried on all of it.
DEPTH = 3  # Of the chain that is drafted. Some readings change only the levels below the first.
SMALLEST_GAIN = 0.01  # As a share of the acceptance length. A sound head can gain this much by chance of training.

Trial = tuple[Variant, Prompts]  # A reading of the head, and the prompts as that reading formats them.


@dataclass(frozen=True)
class Reading:
    """One way to read a head's files, and how the head then does."""

    name: str
    """What differs from how jspec reads them."""
    prompts: int
    """How many it was tried on."""
    new_tokens: int
    """The most tokens of each reply that it was tried on."""
    acceptance_length: float
    """Tokens for each round."""
    gain: float = 0.0
    """That, less the acceptance length as jspec reads them."""
    interval: tuple[float, float] | None = None
    """The gain's paired 95% interval over prompts. None if all prompts tie."""
    is_better: bool = False
    """Whether the gain stands, after allowing for the number of readings that were tried."""
    remedy: str = ""
    """How to change the files or the command, so that jspec reads the head in this way."""
    head: Head | None = field(default=None, repr=False, compare=False)
    """The head as this reading has it."""


@dataclass(frozen=True)
class Misreadings:
    """What `measure_misreadings` found. It prints as a table and a verdict."""

    readings: tuple[Reading, ...]
    """On the start of the text: first the head as jspec reads it, and then each other reading."""
    finalists: tuple[Reading, ...]
    """Likewise on all of it, for the three readings that gained most. Empty if none gained."""
    method: str
    """What was run."""

    @property
    def cause(self) -> Reading | None:
        """The best of the finalists that are better than jspec's, or None if none is."""
        better = [one for one in self.finalists if one.is_better]
        return max(better, key=lambda one: one.gain, default=None)

    def __repr__(self) -> str:
        tables = [_table(readings) for readings in (self.readings, self.finalists) if readings]
        if cause := self.cause:
            verdict = f"Cause: {cause.name}. {cause.remedy} Then measure again, since there may be a second cause."
        else:
            verdict = (
                "No misreading found: no other reading is clearly better. More prompts can show a smaller gain. If the "
                "head still disappoints, it may be for another target or another kind of text, or need more training."
            )
        return "\n\n".join([self.method, *tables, textwrap.fill(verdict, 110)])


def _table(readings: Sequence[Reading]) -> str:
    def row(one: Reading) -> list[str]:
        interval = "{:+.2f} to {:+.2f}".format(*one.interval) if one.interval else ""
        return [one.name, f"{one.acceptance_length:.2f}", "" if one is readings[0] else f"{one.gain:+.2f}", interval]

    headers = [
        f"Reading ({readings[0].prompts} replies of up to {readings[0].new_tokens} tokens)",
        "Acceptance length",
        "Gain",
        "95% interval",
    ]
    return tabulate(map(row, readings), headers, disable_numparse=True)


def measure_misreadings(
    head: Head | PathLike, target: Outline, prompts: Iterable[PromptLike] | None = None, *,
    max_new_tokens: int = NEW_TOKENS, arch: str | None = None,
) -> Misreadings:  # fmt: skip
    """Try the usual misreadings of a head's files, one at a time, and name the one that explains a low acceptance.

    The target replies greedily, under each chat format that is tried, and every reading drafts a chain along those
    replies. All readings are tried on the first 24 tokens of 20 replies, and the three that gain most on all the
    text.

    Args:
        head: A head, or what `load_head` takes. "own" is the target's own MTP layer.
        target: The model that it drafts for.
        prompts: At least 4, in any form. Only a first turn is used. The default is the 20 built-in ones.
        max_new_tokens: The longest reply.
        arch: As for `load_head`.

    Returns:
        Each reading's acceptance length, and the `cause` if there is one.
    """
    require(not isinstance(prompts, str), "prompts must be a list. For a file or a set, use load_prompts.")
    prompts = load_prompts("builtin") if prompts is None else list(prompts)
    require(len(prompts) >= FEWEST_PROMPTS, f"An interval needs at least {FEWEST_PROMPTS} prompts, not {len(prompts)}.")
    require(max_new_tokens >= 2, f"max_new_tokens must be at least 2, not {max_new_tokens}.")
    require(arch is None or not isinstance(head, Head), "arch is for a head that is given by name.")
    target = loaded(target)
    if not isinstance(head, Head):
        head = load_own_mtp(MtpConfig(), target) if head == "own" else load_head(head, target, arch=arch)
    own_ids = [tuple(encode(target.origin, prompt)) for prompt in prompts]
    for index, ids in enumerate(own_ids):
        check_prompt(ids, Settings(), target.vocab_size, target.max_positions, f"Prompt {index}")
    trials: list[Trial] = [(variant, own_ids) for variant in variants_of(head, target)]
    trials += _other_chats(head, target, prompts, own_ids)
    comparison = _Comparison(head, target, own_ids, trials, max_new_tokens)
    readings = comparison.run(trials, FIRST_PROMPTS, min(FIRST_TOKENS, max_new_tokens))
    gains = sorted(zip(readings[1:], trials, strict=True), key=lambda pair: -pair[0].gain)
    best = [trial for reading, trial in gains[:FINALISTS] if reading.gain > 0]
    finalists = comparison.run(best, len(prompts), max_new_tokens) if best else []
    method = f"Greedy replies, drafted as chains of depth {comparison.depth}."
    return Misreadings(tuple(readings), tuple(finalists), method)


class _Comparison:
    """Compares readings with jspec's own, prompt by prompt."""

    def __init__(self, head: Head, target: Outline, own_ids: Prompts, trials: Sequence[Trial], max_new_tokens: int):
        self._head, self._own_ids, self._tried, self._max_new_tokens = head, own_ids, len(trials), max_new_tokens
        heads = [head, *(variant.head for variant, _ in trials)]
        self.depth = min(DEPTH, *(one.drafter().max_depth or DEPTH for one in heads))
        longest = max(len(one) for ids in (own_ids, *(ids for _, ids in trials)) for one in ids)
        self._replays = Replays(
            build_decoder(target, head.drafter(), depth=self.depth, width=1, coupled=False),
            taps=tuple(sorted({tap for one in heads for tap in one.taps})),
            rows=min(FIRST_PROMPTS, len(own_ids)),
            max_length=min(target.max_positions, round_up(longest + max_new_tokens, 64)),
            max_new_tokens=max_new_tokens,
        )
        # A set of prompts is often sorted by category, so the first to be used are spread evenly over it.
        stride = -(-len(own_ids) // FIRST_PROMPTS)
        self._order = sorted(range(len(own_ids)), key=lambda index: index % stride)

    def run(self, trials: Sequence[Trial], most_prompts: int, new_tokens: int) -> list[Reading]:
        """jspec's own reading, and then each of `trials`."""
        chosen = self._order[:most_prompts]
        samples = [Sample(index, 0, None, list(self._own_ids[index]), [], None, "length", []) for index in chosen]

        def acceptance(head: Head | None, ids: Prompts) -> Estimate:
            """With no head, that of the n-gram drafter."""
            # Which layers the features come from is only data. So every copy claims the same, and shares a program.
            drafter = changed(head, taps=self._head.taps).drafter() if head else NgramDrafter()
            taps = tuple(head.taps) if head else ()
            emitted = self._replays.emitted(drafter, taps, [ids[index] for index in chosen], new_tokens)
            found = Units(samples).ratio(samples, emitted.sum(axis=0), np.count_nonzero(emitted, axis=0), LENGTH)
            return found or Estimate(1.0)  # If every reply ends at once, there is no round.

        say(f"Trying {len(trials)} other readings on the replies to {len(chosen)} prompts...")
        with progress("Readings", len(trials)) as advance:
            # At full length now, so that the finalists need no second pass.
            self._replays.recordings([self._own_ids[index] for index in chosen], self._max_new_tokens)
            stored = acceptance(self._head, self._own_ids)
            readings = [Reading("as jspec reads it", len(chosen), new_tokens, stored.value, head=self._head)]
            for variant, ids in trials:
                found = acceptance(variant.head, ids)
                reading = compared(variant, len(chosen), new_tokens, found, stored, self._tried)
                if reading.is_better and ids != self._own_ids:
                    # Other replies may just repeat themselves more, which helps any drafter.
                    easier = acceptance(None, ids) - acceptance(None, self._own_ids)
                    reading = replace(reading, is_better=least_gain(found - stored - easier, self._tried) > 0)
                readings.append(reading)
                advance(len(readings) - 1)
        return readings


def compared(variant: Variant, prompts: int, new_tokens: int, found: Estimate, stored: Estimate, tried: int) -> Reading:
    gain = found - stored
    is_better = least_gain(gain, tried) > 0 and gain.value > SMALLEST_GAIN * stored.value
    return Reading(
        variant.name,
        prompts,
        new_tokens,
        found.value,
        gain.value,
        gain.interval,
        is_better,
        variant.remedy,
        variant.head,
    )


def least_gain(gain: Estimate, tried: int) -> float:
    """The lower end of an interval so wide that all `tried` of them hold together 95% of the time (Bonferroni)."""
    from scipy.special import stdtrit  # Slow to import.

    if gain.interval is None:
        return -np.inf
    (source,) = gain.sources.values()
    return gain.value - float(stdtrit(source.freedom, 1 - 0.025 / tried) * np.sqrt(source.variance))


def _other_chats(head: Head, target: Outline, prompts: Sequence[PromptLike], own_ids: Prompts) -> Iterator[Trial]:
    """Each other way to format the prompts that gives other ids, and leaves room for a reply."""
    seen, origin, room = [own_ids], target.origin, target.max_positions
    for name, tokenizer, remedy in _formats(head, origin) if origin.tokenizer else ():
        try:
            ids = [tuple(encode(replace(origin, tokenizer=tokenizer), prompt)) for prompt in prompts]
        except JspecError:  # For instance, this template takes no system prompt.
            continue
        if ids not in seen and all(0 < len(one) < room for one in ids):
            seen.append(ids)
            yield Variant(name, head, remedy), ids


def _formats(head: Head, origin: Origin) -> Iterator[tuple[str, Tokenizer, str]]:
    given, trained = origin.require_tokenizer("text"), head.notes.get("target") or {}
    if "chat_template" in trained:
        as_trained = {
            "template": trained["chat_template"],
            "system": trained["system"],
            "thinking": trained["thinking"],
        }
        remedy = "Set --chat-template, --system and --thinking as jspec.target in the head's config.json has them."
        yield "chat as in training", replace(given, **as_trained), remedy
    if origin.folder != Origin.folder and (own := Tokenizer.load(origin.folder, None, None, None)):
        yield "the target's own chat format", own, "Leave out --chat-template, --system and --thinking."
    if given.template:
        yield (
            "empty system prompt",
            replace(given, system=""),
            "Run with --system '', or train with this system prompt.",
        )
        plain = replace(given, template=None, system=None, thinking=None)
        yield "no chat template", plain, "Run with --chat-template none, or train on chats."
    if "enable_thinking" in (given.template or ""):
        for value in (True, False):
            remedy = f"Run with enable_thinking set to {value}, by --thinking."
            yield f"thinking {'on' if value else 'off'}", replace(given, thinking=value), remedy

"""Have the target write its own training text."""

import contextlib
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from jspec.build import build_decoder, random_bits
from jspec.common.console import progress, say, warn
from jspec.common.errors import require
from jspec.core.protocols import Taps
from jspec.core.settings import Settings
from jspec.data.corpus import FORMAT_VERSION, HEADER_FILE, SAMPLES_FILE, Corpus, CorpusSample, prompt_digest
from jspec.data.prompt_files import Prompt
from jspec.data.prompts import PromptSource, load_prompts
from jspec.devices.kernels import KernelName
from jspec.engine.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.engine.features import feature_engine
from jspec.engine.prompting import PromptLike, encode
from jspec.engine.requests import Request
from jspec.evaluation.conversations import turn_prompt
from jspec.evaluation.metrics import LOOP_TOKENS, length_before_loop
from jspec.heads.eagle import default_taps
from jspec.models.checkpoint import read_weights
from jspec.models.model import Model
from jspec.models.tokenizer import user
from jspec.storage.files import PathLike, append_line, locked, resume_lines
from jspec.storage.identity import algorithms, claim, digest, folder_of, later_facts, options_of
from jspec.training.features import FeatureCache

_MAX_USER_TOKENS = 96
_PATIENCE = 256  # Unusable samples in a row before giving up.

# Writes one sample: it yields what it wants generated, and is sent the finished request.
Writer = Generator[tuple[PromptLike, Settings, int], Request, CorpusSample | None]


@dataclass(frozen=True)
class CorpusConfig:
    """How `build_corpus` writes samples."""

    max_new_tokens: int = 192
    """The longest reply."""
    max_length: int = 1024
    """The longest sample. A conversation is cut before the turn that does not fit."""
    temperature: float = 0.0
    """For the replies. User turns are always sampled at 1."""
    own_prompts: float = 0.0
    """With a prompt file, the share of samples whose user turn the target writes."""
    keep_replies: bool = False
    """Use the answers in the prompt file where there are some, in place of the target's."""
    seed: int = 0
    """For the order of the prompts, and for sampling."""

    def __post_init__(self) -> None:
        require(0 <= self.own_prompts < 1, f"own_prompts must be at least 0 and below 1, not {self.own_prompts}.")
        Settings(temperature=self.temperature, max_new_tokens=self.max_new_tokens)


def build_corpus(
    target: Model,
    tokens: int,
    prompts: PromptSource | None = None,
    config: CorpusConfig | None = None,
    *,
    out: PathLike | None = None,
    batch_size: int | None = None,
    kernel: KernelName = "auto",
    feature_folder: PathLike | None = None,
    feature_taps: Taps | None = None,
) -> Corpus:
    """Have the target write text to train a head on.

    Args:
        target: The model.
        tokens: Stop once the replies hold this many tokens.
        prompts: Whatever `load_prompts` takes. With none, the target writes the user's turns too.
        config: How samples are written.
        out: A folder to save samples in as they come. The same call then resumes, and more `tokens` extends it.
        batch_size: Samples written at once. The default is 32 on a CPU and 64 on a GPU.
        kernel: The back end of attention.
        feature_folder: Also store the target's features here. Training with the same folder need not run the target.
        feature_taps: The layers to store. The default is EAGLE-3's.

    Returns:
        The corpus.
    """
    config, target = config or CorpusConfig(), read_weights(target)
    require(tokens >= 1, f"tokens must be at least 1, not {tokens}.")
    require(
        prompts is not None or not (config.own_prompts or config.keep_replies),
        "own_prompts and keep_replies need prompts.",
    )
    loaded = None if prompts is None else load_prompts(prompts)
    require(
        not config.keep_replies or any(p.replies for p in loaded or ()),
        "keep_replies is set, but no prompt has replies.",
    )
    all_kept = config.keep_replies and all(len(prompt.replies) >= prompt.turn_count for prompt in loaded or ())
    if all_kept and config.temperature and not config.own_prompts:
        warn("temperature has no effect, since every reply is kept from the prompts.")
    opening = _user_turn_opening(target) if loaded is None or config.own_prompts else []
    engine_config = EngineConfig(
        batch_size=(32 if jax.default_backend() == "cpu" else 64) if batch_size is None else batch_size,
        max_length=min(config.max_length, target.max_positions),
        prefill_chunk=32 if jax.default_backend() == "cpu" else None,  # These prompts are short.
    )
    features = None
    require(feature_folder is not None or feature_taps is None, "feature_taps need a feature_folder.")
    if feature_folder is not None:
        layers = len(target.layers)
        taps = feature_taps or tuple(tap for tap in default_taps(layers) if 0 <= tap <= layers)
        target.check_taps(taps)
        features = FeatureCache(feature_folder, target, taps)
    decoder, identity = build_decoder(target, kernel=kernel), target.identity()

    with contextlib.ExitStack() as stack:
        rows = []
        if out is not None:
            made_with = {
                "target": identity.without("name", "revision"),
                "prompts": loaded and digest([prompt.identity() for prompt in loaded]),
            }
            later = later_facts(dtype=target.dtype.name) | algorithms("sampling", "corpus") | random_bits()
            settings = options_of(config) | made_with | later
            out = folder_of(out, HEADER_FILE, FORMAT_VERSION, settings)
            stack.enter_context(locked(out))
            claim(out / HEADER_FILE, FORMAT_VERSION, settings, target=identity)
            rows = resume_lines(Path(out) / SAMPLES_FILE)
        corpus = Corpus([CorpusSample.from_json(row) for row in rows], identity)
        written, first = corpus.tokens, rows[-1]["index"] + 1 if rows else 0
        if written >= tokens:
            return corpus
        if features:
            features.reserve(tokens - written)
        engine = feature_engine(decoder, engine_config, features.taps if features else ())
        say("Writing the corpus. The first samples are slow, while the model compiles.")
        writers = (
            (index, _write_sample(target, index, prompt, opening, config, engine.max_length, features))
            for index, prompt in itertools.islice(enumerate(_sources(loaded, config)), first, None)
        )
        update, dropped, last_kept = stack.enter_context(progress("Writing the corpus", tokens, written)), 0, first
        for index, sample in _in_order(engine, writers, tokens - written, config.max_new_tokens):
            if sample is None:
                dropped += 1
                require(
                    index - last_kept < _PATIENCE,
                    f"{_PATIENCE} samples in a row were empty, too long or looping. "
                    "Check the prompts, the chat template and max_length.",
                )
                continue
            corpus.samples.append(sample)
            if out is not None:
                append_line(Path(out) / SAMPLES_FILE, {"index": index} | sample.to_json())
            written, last_kept = written + int(sample.supervised.sum()), index
            update(written)
            if written >= tokens:
                break
    require(corpus.samples, "Every sample was empty, too long or looping. Check the prompts and max_length.")
    if written < tokens:
        warn(f"The prompts ran out at {written} of {tokens} tokens. Give more, or set own_prompts.")
    say(
        f"The corpus has {written} supervised tokens in {len(corpus.samples)} samples. "
        f"{dropped} were empty, too long or looping, and left out."
    )
    return corpus


def _user_turn_opening(target: Model) -> list[int]:
    """The ids after which a user's message begins."""
    tokenizer, marker = target.origin.require_tokenizer("writing its own prompts"), "MESSAGE-GOES-HERE"
    require(tokenizer.template, f"{target.origin.name} has no chat template to write prompts with. Give prompts.")
    return tokenizer.encode(tokenizer.format([user(marker)]).partition(marker)[0])


def _sources(prompts: Sequence[Prompt] | None, config: CorpusConfig) -> Iterator[Prompt | None]:
    """Each sample's prompt, shuffled so that any start of a corpus is a fair mix. None is the target's own."""
    if prompts is not None:
        rng = np.random.default_rng(config.seed)
        for index in rng.permutation(len(prompts)):
            while rng.random() < config.own_prompts:
                yield None
            yield prompts[index]
    while prompts is None or config.own_prompts:
        yield None


def _write_sample(
    target: Model, index: int, prompt: Prompt | None, opening: list[int], config: CorpusConfig, max_length: int,
    cache: FeatureCache | None,
) -> Writer:  # fmt: skip
    if prompt is None:
        asked = yield opening, Settings(temperature=1.0, seed=config.seed, max_new_tokens=_MAX_USER_TOKENS), -1
        if asked.finish_reason != "stop" or not asked.text.strip():
            return None
        prompt = Prompt(index, (asked.text.strip(),))
    settings = Settings(temperature=config.temperature, seed=config.seed, max_new_tokens=config.max_new_tokens)
    ids: list[int] = []
    spans, replies, features = [], list[str](), None
    for turn in range(prompt.turn_count):
        context = _next_context(target, prompt, replies, ids)
        if len(context) >= max_length:
            break
        if config.keep_replies and turn < len(prompt.replies):
            text, computed = prompt.replies[turn], None
            reply = (target.tokenizer.encode_piece(text) + _turn_end(target))[: max_length - len(context)]
        else:
            request = yield context, settings, turn
            text, reply, computed = request.text, request.token_ids, request.features
        # What comes before a loop is sound text, which took as long to write as any other.
        sound = length_before_loop(reply)
        if sound == len(reply) > 0 or sound >= LOOP_TOKENS:
            ids, replies, features = context + reply[:sound], [*replies, text], computed
            spans.append((len(context), len(ids)))
        if not reply or sound < len(reply):
            break
    if cache is not None and features is not None:
        cache.add(np.array(ids), features)
    name = prompt_digest(prompt.turns[0] if prompt.turns else prompt.prompt_ids or ())
    return CorpusSample(np.array(ids, np.int32), tuple(spans), name) if spans else None


def _next_context(target: Model, prompt: Prompt, replies: list[str], ids: list[int]) -> list[int]:
    """`ids` with the next user turn added. What the target wrote is never tokenised again."""
    if not replies:
        return encode(target, turn_prompt(prompt, []))
    tokenizer, marker = target.tokenizer, "REPLY-GOES-HERE"
    after_reply = tokenizer.format(prompt.messages([*replies[:-1], marker])).rpartition(marker)[2]
    rest = tokenizer.encode_piece(after_reply)
    already_ended = ids[-1] in target.end_tokens and rest[:1] == ids[-1:]
    return ids + rest[already_ended:]


def _turn_end(target: Model) -> list[int]:
    """The end token with which the template closes a reply."""
    closing = _next_context(target, Prompt(0, ("a", "b")), ["c"], [-1])
    return [token for token in closing if token in target.end_tokens][:1] or list(target.end_tokens[:1])


def _in_order(
    engine: Engine, writers: Iterator[tuple[int, Writer]], wanted: int, longest: int
) -> Iterator[tuple[int, CorpusSample | None]]:
    """Run many writers at once, and yield their samples by index, so that batching changes nothing."""
    running: dict[Request, tuple[int, Writer]] = {}
    started: list[int] = []
    finished: dict[int, CorpusSample | None] = {}
    samples, tokens = 1, longest // 2  # A first guess at the tokens per sample.

    def advance(index: int, writer: Writer, request: Request | None) -> None:
        nonlocal samples, tokens, wanted
        try:
            prompt, settings, turn = writer.send(request)  # type: ignore[arg-type]
            running[engine.submit(prompt, settings, id=index, turn=turn)] = index, writer
        except StopIteration as stop:
            finished[index] = stop.value
            size = 0 if stop.value is None else int(stop.value.supervised.sum())
            samples, tokens, wanted = samples + 1, tokens + size, wanted - size

    while True:
        # Start no more than seem needed: what is still running at the end is thrown away.
        while len(running) < (engine.config.batch_size or 1) and len(running) * tokens / samples < wanted:
            index, writer = next(writers, (-1, None))
            if writer is None:
                break
            started.append(index)
            advance(index, writer, None)
            if not running:
                break
        if not started:
            return
        engine.step()
        for request in [request for request in running if request.done]:
            advance(*running.pop(request), request)
        while started and started[0] in finished:
            yield started[0], finished.pop(started.pop(0))

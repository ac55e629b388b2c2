"""A request's text, with real tokenizers and no model."""

import functools

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

import jspec
from jspec.engine.requests import Request
from jspec.models.tokenizer import Tokenizer

SPECIAL = ["<s>", "<|end|>", "<|user|>"]
WORDS = [b"A", b"a", b"b", b" ", b"ab", b" b"]
KINDS = ["byte-fallback", "byte-level"]


@functools.cache
def tokenizer_of(kind, template="chat"):
    """The tokenizer, and the bytes of each of its ids."""
    single = [bytes([byte]) for byte in range(256)]
    if kind == "byte-fallback":  # As Llama 2's and Gemma's are.
        pieces = [*single, *WORDS]
        names = [f"<0x{byte:02X}>" for byte in range(256)] + [word.decode().replace(" ", "▁") for word in WORDS]
        vocabulary = {name: id for id, name in enumerate(names)}
        core = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "b")], byte_fallback=True))
        core.normalizer = normalizers.Replace(" ", "▁")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(steps)
    else:  # Some of its tokens end one character and begin the next.
        visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in visible]
        letters = {byte: chr(byte) for byte in visible} | {byte: chr(256 + at) for at, byte in enumerate(others)}
        pieces = [*single, b"ab", b" a", b"a\xe4", b"\xb8\xad\xe4", b"\xad\xf0\x9f"]
        vocabulary = {"".join(map(letters.get, piece)): id for id, piece in enumerate(pieces)}
        core = tokenizers.Tokenizer(models.BPE(vocabulary, []))
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return Tokenizer(core, {}, template), [*pieces, *[b""] * (len(SPECIAL) + 1)]  # The last id is unused.


def streamed(tokenizer, ids, stop=(), per_round=1):
    """The finished request, and its text after each round."""
    request, texts = Request(0, 0, [0], jspec.Settings(stop=stop), len(ids), tokenizer), []
    for start in [0, *range(1, len(ids), per_round)]:
        if not request.done:
            tokens = ids[start : start + (per_round if start else 1)]
            request.extend(tokens, [0.0] * len(tokens))
            texts.append(request.text)
    assert all(request.text.startswith(text) for text in texts)
    return request, texts


def random_ids(rng, tokenizer, pieces, count):
    """Whole characters, broken ones, words, special tokens and an id that has no token."""
    choices = [tokenizer.encode_piece(text) for text in ("€", "中", "😀", "\ufffd", "é")]
    choices += [ids[:-1] for ids in choices] + [ids[1:] for ids in choices] + [[0xFF], [ord("a")], [ord("b")]]
    choices += [[id] for id in range(256, len(pieces))]
    return [id for index in rng.integers(len(choices), size=count) for id in choices[index]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_character_costs_only_itself(kind):
    tokenizer, _ = tokenizer_of(kind)
    request, texts = streamed(tokenizer, tokenizer.encode_piece("A€中😀")[:9])
    assert texts[-2] == "A€中" and request.text == "A€中\ufffd" == tokenizer.decode_output(request.token_ids)
    assert request.sample().text_ends == [1, 1, 1, 2, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("template", ["chat", None])
@pytest.mark.parametrize("kind", KINDS)
def test_any_tokens_give_pythons_decoding_of_their_bytes(kind, template):
    (tokenizer, pieces), rng = tokenizer_of(kind, template), np.random.default_rng(0)
    for _ in range(100):
        ids = random_ids(rng, tokenizer, pieces, 20)
        expected = b"".join(pieces[id] for id in ids).decode(errors="replace")
        expected = expected.removeprefix(" ") if kind == "byte-fallback" and template else expected
        request, texts = streamed(tokenizer, ids, per_round=int(rng.integers(1, 5)))
        assert request.text == expected == tokenizer.decode_output(ids)
        assert request.sample().text_ends == [len(text) for text in texts]


@pytest.mark.parametrize("stop", [("ab",), ("aab", "b a"), ("中中", "a€"), ("abab", "ba")])
@pytest.mark.parametrize("kind", KINDS)
def test_the_text_ends_at_the_first_token_that_completes_a_stop_string(kind, stop):
    (tokenizer, _), rng, reasons = tokenizer_of(kind, None), np.random.default_rng(0), set()
    for _ in range(40):
        ids = tokenizer.encode_piece("".join(rng.choice([*"aab 中€", "<s>"], 12)))
        texts = [tokenizer.decode_output(ids[: count + 1]) for count in range(len(ids))]
        last = next((at for at, text in enumerate(texts) if any(one in text for one in stop)), len(ids) - 1)
        cut = min((texts[last].index(one) for one in stop if one in texts[last]), default=None)
        request, _ = streamed(tokenizer, ids, stop, per_round=3)
        assert (request.token_ids, request.text) == (ids[: last + 1], texts[last][:cut])
        reasons.add(request.finish_reason)
    assert reasons == {"stop", "length"}


@pytest.mark.parametrize(
    ("stop", "written", "text", "last"),
    [
        ("<|user|>", "a<s>b<|user|>ab", "ab", "<|user|>"),
        ("b<|user|>", "b a<|user|>ab<|user|>a", "b aa", "<|user|>"),
        ("<|user|>b", "a<|user|>a<|user|>ba", "aa", "b"),
        ("<|end|><|user|>", "a<|end|>b<|end|><|user|>a", "ab", "<|user|>"),
        (("<|user|>a", "ab"), "Aa<|user|>bA", "A", "b"),
        ("user", "a<|user|>b", "ab", None),
        ("b<|user|>", "ab<|end|>", "ab", None),
    ],
)
def test_a_stop_string_may_have_special_tokens(stop, written, text, last):
    tokenizer, _ = tokenizer_of("byte-fallback")
    request, _ = streamed(tokenizer, tokenizer.encode_piece(written), stop)
    assert (request.text, request.finish_reason) == (text, "stop" if last else "length")
    assert last is None or tokenizer.piece(request.token_ids[-1]) == last


def test_the_raw_text_shows_special_tokens_up_to_the_stop_string():
    tokenizer, _ = tokenizer_of("byte-level")
    request, _ = streamed(tokenizer, tokenizer.encode_piece("<s>中<|end|><|user|>aa<s>b<s>"), stop="ab")
    assert (request.text, request.raw_text) == ("中a", "<s>中<|end|><|user|>a")


@pytest.mark.parametrize("unit", [[ord("a")], [0xE4, 0xB8, 0xAD], [0xFF], [256 + len(WORDS)]])
def test_the_work_for_a_token_does_not_grow_with_the_text(unit, monkeypatch):
    (tokenizer, _), decoded, decode = tokenizer_of("byte-fallback"), [], Tokenizer.decode
    monkeypatch.setattr(Tokenizer, "decode", lambda self, ids, **more: decoded.append(len(ids)) or decode(self, ids))
    request, _ = streamed(tokenizer, unit * 300, stop=("ab", "b<|user|>"))
    assert len(request.sample().text_ends) == 300 * len(unit) and sum(decoded) <= 12 * 300 * len(unit)

"""`jspec generate` shows reasoning apart from the answer, as the tokens arrive."""

import pytest
import tokenizers

import jspec
from jspec.cli.generate import _show
from jspec.engine.reply_parts import reply_parts
from jspec.engine.requests import Request
from jspec.models.tokenizer import Tokenizer

THINKING = "{% for m in messages %}{{ m.content }}{% endfor %}{# <think> #}"
CHANNELS = (
    "{% for m in messages %}{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
IN_CHANNELS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|end|>"


@pytest.mark.parametrize("tags_are_special", [True, False])
@pytest.mark.parametrize(
    ("template", "prompt", "reply", "reasoning", "answer"),
    [
        (THINKING, "?", " a <b and [c", None, " a <b and [c"),
        (THINKING, "?", "\n<think>\nHm.</think>\n\nYes.\n\nNo.", "Hm.", "Yes.\n\nNo."),
        (THINKING, "?<think>\n", "Hm.</think>Yes. STOP no", "Hm.", "Yes. "),
        (THINKING, "?", "<think>Hm, if", "Hm, if", ""),
        (CHANNELS, "?", IN_CHANNELS, "Hm.", "Yes."),
        (CHANNELS, "?", "<|channel|>final<|message|>Yes.", None, "Yes."),
    ],
)
def test_only_the_answer_goes_to_standard_output(template, prompt, reply, reasoning, answer, tags_are_special, capsys):
    core = tokenizers.Tokenizer(tokenizers.models.BPE({chr(id): id for id in range(128)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    core.add_special_tokens(["<|start|>", "<|end|>", "<|channel|>", "<|message|>"])
    core.add_special_tokens(["<think>", "</think>"] if tags_are_special else [])
    tokenizer = Tokenizer(core, {}, template)
    ids = tokenizer.encode_piece(reply)
    request = Request(0, 0, tokenizer.encode_piece(prompt), jspec.Settings(stop="STOP"), len(ids), tokenizer)

    def stream():
        while not request.done:
            request.extend([ids[len(request.token_ids)]], [0.0])
            yield ""

    _show(reply_parts(tokenizer, request, stream()))
    out, err = capsys.readouterr()
    assert out == answer + "\n" and err.partition("Warning")[0] == (f"Reasoning: {reasoning}\n" if reasoning else "")
    assert ("still reasoning" in err) == (not answer)

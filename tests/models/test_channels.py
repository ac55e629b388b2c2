"""A chat in gpt-oss's form, in which one token closes the reasoning and another the reply. The template is
model-written, after the real one.
"""

import pytest
import tokenizers

import jspec
from jspec.corpus.inspection import marked
from tests.support.models import write_model
from tests.support.tokenizers import write_small_tokenizer

MARKS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|return|>"]
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if loop.last and m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
REPLY = "<|channel|>analysis<|message|>a b<|end|><|start|>assistant<|channel|>final<|message|>hello<|return|>"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = write_small_tokenizer(tmp_path_factory.mktemp("channels"), "byte-level")
    core = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.add_special_tokens(MARKS)
    core.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    write_model(folder, vocab_size=320, max_position_embeddings=256, eos_token_id=core.token_to_id("<|return|>"))
    return jspec.load_target(folder, layers=False)


def test_a_reply_goes_on_past_its_reasoning_and_a_users_turn_does_not(target):
    tokenizer = target.tokenizer
    assert [tokenizer.piece(id) for id in (*target.end_tokens, tokenizer.user_end())] == ["<|return|>", "<|end|>"]


def test_a_later_turn_is_shown_only_the_answer(target):
    ids = target.tokenizer.encode_piece(REPLY)
    assert [target.tokenizer.reply_in([], own, target.tokenizer.decode(own))["content"] for own in (ids, ids[:9])] == [
        "hello",
        "",
    ]


def test_kept_reasoning_is_trained_on_in_its_channel(target):
    chat = [{"role": "user", "content": "why"}, {"role": "assistant", "content": "hello", "reasoning_content": "a b"}]
    (sample,) = jspec.build_corpus(target, None, [{"messages": chat}], jspec.CorpusConfig(keep_replies=True))
    assert marked(sample, target.tokenizer).endswith(f"<|start|>assistant⟦{REPLY}⟧")

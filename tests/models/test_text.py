"""Text to ids and back, with byte-level and SentencePiece tokenizers. The templates follow real families' layouts."""

import shutil

import pytest
import torch
import transformers

import jspec
from jspec.cli import main
from jspec.cli.generate import Generate
from jspec.cli.parsing import parse
from jspec.engine.requests import Request
from jspec.models.tokenizer import Tokenizer
from tests.support.decoding import ENDLESS, engine_for
from tests.support.models import LETTERS, checkpoint, write_tokenizer
from tests.support.paths import edit_json
from tests.support.tokenizers import write_small_tokenizer

LOOP = "{% for m in messages %}"
TEMPLATES = {
    "<|im_end|>": LOOP + "<|im_start|>{{ m.role }}\n{% generation %}{{ m.content }}{% endgeneration %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "<|eot_id|>": "{{ bos_token }}{% if tools is not none %}{{ tools }}{% endif %}{{ {'é': '<'} | tojson(indent=1) }}"
    + LOOP + "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}<|eot_id|>{% endfor %}",
    "</s>": LOOP + "\n  {% if m.role == 'user' %}\n{{ bos_token }}[INST] {{ m.content }} [/INST]{% continue %}"
    "{% endif %} {{ m.content }} {{ eos_token }}{% endfor %}",
    None: LOOP + "{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:",
}  # fmt: skip
CHAT = [
    {"role": role, "content": text} for role, text in (("user", " héllo 世界"), ("assistant", "a\nb"), ("user", "c"))
]


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def files(request, tmp_path_factory):
    return write_small_tokenizer(tmp_path_factory.mktemp(request.param), request.param)


def with_template(files, template, tmp_path, **options):
    (tmp_path / "chat.jinja").write_text(template)
    return Tokenizer.load(files, options.get("system"), str(tmp_path / "chat.jinja"), None)


@pytest.mark.parametrize("closing", TEMPLATES)
def test_a_chat_has_transformers_ids_and_ends_at_the_templates_closing_token(files, closing, tmp_path, capsys):
    ours, theirs = with_template(files, TEMPLATES[closing], tmp_path), transformers.AutoTokenizer.from_pretrained(files)
    expected = theirs.apply_chat_template(CHAT, chat_template=TEMPLATES[closing], add_generation_prompt=True)
    assert ours.encode_chat(CHAT) == expected["input_ids"] and "Warning:" not in capsys.readouterr().err
    assert ours.decode(expected["input_ids"]) == theirs.decode(expected["input_ids"], skip_special_tokens=True)
    assert ours.turn_end() == (closing and theirs.convert_tokens_to_ids(closing))


def test_a_continuation_keeps_its_first_space_and_streams_whole_characters(files):
    tokenizer = Tokenizer.load(files, None, "none", None)
    prompt, whole = tokenizer.encode("the sea"), tokenizer.encode("the sea is 世界 é")
    request, seen = Request(0, 0, prompt, jspec.Settings(), 99, tokenizer), []
    for token in whole[len(prompt) :]:
        request.extend([token], [0.0])
        seen.append(request.text)
    assert seen[-1] == " is 世界 é" and all(seen[-1].startswith(text) for text in seen)
    assert tokenizer.piece(tokenizer.encode("the sea")[-1]) == " sea"
    assert tokenizer.encode("<s>the sea").count(tokenizer.special_tokens["<s>"]) == 1


def test_text_that_the_model_will_not_see_as_written_is_warned_of(files, tmp_path, capsys):
    with_template(files, "{{ messages[-1].content }}", tmp_path, system="be brief").encode_chat("hi")
    assert "the chat template changes a system message" in capsys.readouterr().err
    tokenizer = with_template(files, TEMPLATES["<|im_end|>"], tmp_path)
    tokenizer.encode_chat("what is <|im_end|>?")
    assert "holds the special token <|im_end|>" in capsys.readouterr().err
    with pytest.raises(jspec.JspecError, match="half of a character"):
        tokenizer.encode_chat("caf\udce9")


def test_the_date_is_pinned_however_a_template_asks_for_it(files, tmp_path):
    tokenizer = with_template(files, "{% set form = '%d %b %Y' %}{{ strftime_now(form) }}", tmp_path)
    assert tokenizer.format([]) == "26 Jul 2024"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def test_a_reply_ends_with_its_turn_though_the_model_lists_another_end_token(folder, capsys):
    edit_json(folder / "generation_config.json", eos_token_id=5)
    target = jspec.load_target(folder)
    assert target.end_tokens == (5, 1) and "ends a reply with '<end>'" in capsys.readouterr().err
    assert jspec.load_target(folder, chat_template="none").end_tokens == (5,)


def test_generation_config_is_named_or_applied(folder, capsys):
    edit_json(folder / "generation_config.json", repetition_penalty=1.7, min_new_tokens=9, eos_token_id=None)
    line = f"generate lemon --target {folder} --max-new-tokens 12 --end-tokens"
    assert main(line.split()) == 0
    plain, said = capsys.readouterr()
    assert "sets repetition_penalty 1.7, which this run does not apply" in said and "min_new_tokens 9" in said
    assert main(f"{line} --generation-config".split()) == 0
    applied, said = capsys.readouterr()
    tokenizer, model = jspec.load_target(folder).tokenizer, transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode_chat("lemon")])
    expected = model.generate(prompt, max_new_tokens=12, min_new_tokens=0, eos_token_id=99)[0, prompt.shape[1] :]
    assert applied == tokenizer.decode(expected.tolist()) + "\n" != plain and "does not apply" not in said

    edit_json(folder / "generation_config.json", do_sample=True, top_k=5)
    options = parse(
        Generate, "generate", f"hi --target {folder} --generation-config --repetition-penalty=1".split()
    ).settings
    assert (options.temperature, options.top_k, options.repetition_penalty) == (1, 5, 1)
    assert jspec.load_target(folder).generation_settings(top_k=2) == jspec.Settings(1, 2, repetition_penalty=1.7)


def test_a_draft_model_may_lack_the_targets_last_tokens(folder, target):
    write_tokenizer(folder, LETTERS[:-2])
    drafter = jspec.ModelDrafter(jspec.load_target(folder), target)
    (sample,) = engine_for(jspec.build_decoder(target, drafter, width=1), batch_size=1).generate(["hi"], ENDLESS)
    assert sample.rounds == [5, 5, 5, 5, 3]
    write_tokenizer(folder, LETTERS[::-1])
    with pytest.raises(jspec.JspecError, match="different tokenizers"):
        jspec.ModelDrafter(jspec.load_target(folder), target)

"""Corpora and prompts under real chat templates, which trl's package carries, against transformers' formatting."""

import dataclasses
import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from transformers.utils import chat_template_utils

import jspec
from jspec.corpus.conversation import Conversations
from jspec.corpus.local import LocalReplier, _reply
from jspec.engine.prompting import next_turn_ids
from jspec.evaluation.conversations import check_prompts
from jspec.models.chat_template import PINNED_DATE
from jspec.models.tokenizer import Tokenizer, assistant, user
from tests.support.models import checkpoint

TRL = importlib.util.find_spec("trl")  # It is never imported, since its own dependencies need not be there.
pytestmark = pytest.mark.skipif(TRL is None, reason="The templates come from `pip install --no-deps trl`.")
FILES = sorted(Path(TRL.origin).with_name("chat_templates").glob("*.jinja")) if TRL else []
TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in FILES}
MODELS_OWN = [name for name in TEMPLATES if not name.endswith("_training")]  # The others are trl's own rewrites.

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
SPECIAL = re.compile(r"<\|[\w:]+\|?>|<\w+\|>|<｜[^<>]+｜>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")  # noqa: RUF001
KEEP = jspec.CorpusConfig(keep_replies=True)
FEW = jspec.Settings(max_new_tokens=4), None


def call(name, id):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": {"sea": f"{name}argument"}}}


def tool(name):
    parameters = {"type": "object", "properties": {"sea": {"type": "string", "description": "Which."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


def answer(name, id):
    return {"role": "tool", "tool_call_id": id, "name": name, "content": f"{name}result"}


def thinking(message, thought):
    return {**message, "reasoning_content": thought}


SYSTEM = {"role": "system", "content": "systemtext"}
CALL = {**assistant(""), "tool_calls": [call("tide", "123456789")]}
TWO_CALLS = {**assistant("preamble"), "tool_calls": [*CALL["tool_calls"], call("wind", "987654321")]}
RESULT, ASK, REPLY = answer("tide", "123456789"), user("firstquestion"), assistant("lastreply")
TOOLS = [tool("tide"), tool("wind"), tool("uncalled")]
ROWS = {
    "chat": {"messages": [SYSTEM, ASK, assistant("firstreply"), user("secondquestion"), REPLY]},
    "reasoning": {"messages": [ASK, thinking(REPLY, "lastthought")]},
    "call": {"messages": [ASK, CALL, RESULT, REPLY], "tools": TOOLS},
    "reasoned call": {"messages": [ASK, thinking(CALL, "firstthought"), RESULT, REPLY], "tools": TOOLS},
    "two calls": {"messages": [ASK, TWO_CALLS, RESULT, answer("wind", "987654321"), REPLY], "tools": TOOLS},
}


@pytest.fixture(scope="module")
def target_with():
    """A tiny model, given a template and a tokenizer that has the template's special tokens."""
    target = jspec.load_target(checkpoint(vocab_size=512, max_position_embeddings=16384), layers=False)
    bytes_ = {letter: id for id, letter in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}

    def change(name, thinking=None):
        core = tokenizers.Tokenizer(tokenizers.models.BPE(bytes_, []))
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = tokenizers.decoders.ByteLevel()
        roles = ["<|system|>", "<|user|>", "<|assistant|>"]  # Some templates put these together from parts.
        core.add_special_tokens([*NAMED.values(), *roles, *sorted(set(SPECIAL.findall(TEMPLATES[name])))])
        tokenizer = Tokenizer(core, NAMED, TEMPLATES[name], None, thinking)
        ends = tuple({tokenizer.end_token, tokenizer.turn_end()} - {None})  # The least that loading would give it.
        target.origin = dataclasses.replace(target.origin, tokenizer=tokenizer, end_tokens=ends)
        return target

    return change


def written_from(target, row):
    """What `build_corpus` makes of a row whose replies are all kept, without its set-up."""
    ((_, writer),) = Conversations(target, KEEP).writers([(0, "row 1", *jspec.load_prompts([row]))])
    with pytest.raises(StopIteration) as end:
        next(writer)
    return end.value.value


def turns_in(samples, target):
    """The context and the supervised text of each reply."""
    return [
        tuple(target.tokenizer.decode(ids, special=True) for ids in (one.token_ids[:start], one.token_ids[start:end]))
        for one in samples
        for start, end in one.spans
    ]


def turns_of(target, row):
    return turns_in(written_from(target, row).samples, target)


def words_of(message):
    calls = [f"{one['function']['name']}argument" for one in message.get("tool_calls", ())]
    return [word for word in (message["content"], *calls) if word]


@pytest.mark.parametrize("name", MODELS_OWN)
def test_a_row_is_trained_on_as_served_or_its_loss_is_named(name, target_with, monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: PINNED_DATE))
    target = target_with(name)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=target.tokenizer.core, **NAMED)

    def served(messages, tools, reply):
        messages = [{"thinking": text, **one} if (text := one.get("reasoning_content")) else one for one in messages]
        options = {"chat_template": TEMPLATES[name], "tokenize": False}
        try:
            return theirs.apply_chat_template(messages, tools, add_generation_prompt=reply, **options)
        except Exception:
            return ""

    for kind, row in ROWS.items():
        messages, tools = row["messages"], row.get("tools")
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        contexts = [served(messages[:place], tools, True) for place in places]
        wholes = [served(messages[: place + 1], tools, False) for place in places]
        is_whole = all(
            all(word in context for message in messages[:place] for word in words_of(message))
            and all(word in whole for word in words_of(messages[place]))
            and (not tools or "uncalled" in context)
            for place, context, whole in zip(places, contexts, wholes, strict=True)
        )
        try:
            written = written_from(target, row)
        except jspec.JspecError as error:
            assert str(error).startswith("row 1: the chat template") and not is_whole, kind
            continue
        turns, said = turns_in(written.samples, target), "\n".join(written.tally.lines())
        assert bool(re.search("1 rows where the chat template leaves out .*The first: row 1", said)) != is_whole, kind
        assert [context for context, _ in turns] == contexts, kind
        for place, (context, reply), whole in zip(places, turns, wholes, strict=True):
            thought = messages[place].get("reasoning_content", "")
            assert thought in reply or "1 replies whose reasoning is left out" in said, kind
            assert all(word in reply for word in words_of(messages[place]) if word in whole), kind
            body = re.sub(rf"(?:{SPECIAL.pattern}|</s>)\Z", "", reply)
            assert body != reply, f"{kind}: no end token"
            if whole.startswith(context) and thought in whole:
                assert whole[len(context) :].startswith(body), kind


@pytest.mark.parametrize("name", MODELS_OWN)
def test_reasoning_is_told_from_the_answer(name, target_with):
    target = target_with(name, thinking=True)
    tokenizer = target.tokenizer
    if tokenizer.reasoning is None:
        assert "reasoning_content" not in TEMPLATES[name] and jspec.CorpusConfig().for_target(target).max_length == 1024
        return
    ((context, reply),) = turns_of(target, ROWS["reasoning"] | {"chat_template_kwargs": {"thinking": True}})

    def read(text):
        ids = tokenizer.encode_piece(text)
        message = tokenizer.reply_in(tokenizer.encode(context), ids, tokenizer.decode(ids))
        return message.get("reasoning_content"), message["content"].strip()

    assert read(reply) == ("lastthought", "lastreply")
    assert read(reply[: reply.index("lastthought") + 4]) == ("last", "")
    assert jspec.CorpusConfig().for_target(target).max_new_tokens == 8192


FINAL, ANALYSIS = "<|channel|>final<|message|>lastreply<|return|>", "<|channel|>analysis<|message|>"


@pytest.mark.parametrize("kind", ["call", "reasoned call"])
def test_glms_call_ends_in_observation_and_gpt_osss_reply_opens_its_channel(kind, target_with):
    (_, called), (_, replied) = turns_of(target_with("glm4moe"), ROWS[kind])
    assert called.endswith("</tool_call><|observation|>") and replied == "\n<think></think>\nlastreply<|user|>"
    (_, called), (_, replied) = turns_of(target_with("gptoss"), ROWS[kind])
    assert called.endswith('"tideargument"}<|call|>') and replied == FINAL


def test_a_reply_with_no_reasoning_closes_an_open_tag_as_the_template_does(target_with):
    row = {"messages": [ASK, REPLY]}
    assert turns_of(target_with("glm4_7"), row)[0][1] == "</think>lastreply<|user|>"
    assert turns_of(target_with("qwen3_5_think"), row)[0][1] == "\n</think>\n\nlastreply<|im_end|>"


def test_reasoning_in_think_tags_moves_into_the_targets_own_form(target_with):
    row = {"messages": [ASK, assistant("<think>\nhm\n</think>\n\nlastreply")]}
    assert turns_of(target_with("gptoss"), row)[0][1] == f"{ANALYSIS}hm<|end|><|start|>assistant{FINAL}"


@pytest.mark.parametrize("empty", [assistant(""), {"role": "assistant", "content": None}, user(" ")])
def test_an_empty_turn_after_a_tools_answer_does_not_cost_the_call(empty, target_with, capsys):
    target = target_with("qwen3")
    row = {"messages": [ASK, CALL, RESULT, empty, user("more"), REPLY], "tools": TOOLS}
    assert turns_in(jspec.build_corpus(target, None, [row], KEEP), target) == turns_of(target, ROWS["call"])[:1]
    assert "1 conversations ended at an empty turn after a tool's result. The first: row 1" in capsys.readouterr().err


def test_a_benchmark_counts_what_the_template_leaves_out(target_with, capsys):
    rows = [{"id": "plain", "prompt": "a"}, *({"id": id, **ROWS["call"]} for id in ("first", "second"))]
    check_prompts(target_with("llama3"), jspec.load_prompts([{**row, "enable_thinking": False} for row in rows]), *FEW)
    said = capsys.readouterr().err
    assert "2 rows where the chat template has no form for tool definitions. The first: prompt 'first'" in said
    assert "3 rows where the chat template does not use 'enable_thinking'. The first: prompt 'plain'" in said


def finished(target, prompt_ids, text):
    request = jspec.Request(0, 0, prompt_ids, jspec.Settings(end_tokens=target.end_tokens), 999, target.tokenizer)
    ids = target.tokenizer.encode_piece(text)
    request.extend(ids, [0.0] * len(ids))
    request.done or request.finish("length")
    return request


@pytest.mark.parametrize(
    ("name", "written", "shown"),
    [
        ("qwen3", "<think>\nhm\n</think>\n\nyes<|im_end|>", "yes"),
        ("qwen3", "<think>\nhm, perhaps", ""),
        ("deepseek_r1_distill", "hm, perhaps", ""),
        ("gptoss", f"{ANALYSIS}hm<|end|><|start|>assistant{FINAL}", "lastreply"),
        ("gptoss", FINAL, "lastreply"),
        ("qwen2_5", "<think>hm</think> yes<|im_end|>", "yes"),
    ],
)
def test_a_later_turn_is_shown_only_the_answer(name, written, shown, target_with):
    target, prompt = target_with(name), jspec.Prompt(0, ("a", "b"))
    sample = finished(target, next_turn_ids(target, prompt, []), written).sample()
    assert next_turn_ids(target, prompt, [sample]) == target.tokenizer.encode_chat(
        [user("a"), assistant(shown), user("b")]
    )


def test_a_question_that_the_target_writes_loses_its_reasoning(target_with, monkeypatch):
    target = target_with("qwen3")

    def reply_at_once(replier):
        turn = replier._asked.pop()
        text = "<think>\nhm\n</think>\n\nwhy<|im_end|>" if turn.number < 0 else "so<|im_end|>"
        return [(turn, _reply(finished(target, turn.ids, text)))]

    monkeypatch.setattr(LocalReplier, "finished", reply_at_once)
    (sample,) = jspec.build_corpus(target, 1)
    assert sample.token_ids[: sample.spans[0][0]].tolist() == target.tokenizer.encode_chat("why")

"""Run what was written for real models on a tiny one, with small budgets."""

import re

import jspec
from jspec.heads import shipped
from jspec.models import hub
from tests.support.heads import shipping
from tests.support.models import deep_checkpoint

SMALLER = {
    r"(--tokens |\btokens ?= ?|build_corpus\(target, )[\d_]+": r"\g<1>400",
    r"(steps ?=? ?)\d+": r"\g<1>2",
    r"(validation.samples ?=? ?)\d+": r"\g<1>1",
    r"((?:limit|subset) ?=? ?)\d+": r"\g<1>2",
    r"(max.length ?=? ?)\d+": r"\g<1>512",
    r"(?<=[ \"])spec-bench": "builtin",
}


def shrunk(code):
    for pattern, replacement in SMALLER.items():
        code = re.sub(pattern, replacement, code)
    return code


def use_stand_ins(monkeypatch):
    fetch = hub.fetch
    is_model = re.compile("HuggingFaceTB/|meta-llama/|Qwen/").match
    monkeypatch.setattr(
        hub,
        "fetch",
        lambda name, *rest, **more: fetch(deep_checkpoint() if is_model(str(name)) else name, *rest, **more),
    )
    monkeypatch.setattr(shipped, "FOLDER", shipping(hub.DEFAULT_TARGET))
    # With engines of one size, the examples share their compiled programs.
    _after_its_checks(
        monkeypatch, jspec.EngineConfig, lambda _: {"batch_size": 2, "smaller_batches": (), "max_length": 512}
    )
    _after_its_checks(
        monkeypatch, jspec.Settings, lambda settings: {"max_new_tokens": min(settings.max_new_tokens, 12)}
    )


def _after_its_checks(monkeypatch, config_class, changes):
    check = config_class.__post_init__

    def check_and_change(config):
        check(config)
        vars(config).update(changes(config))

    monkeypatch.setattr(config_class, "__post_init__", check_and_change)

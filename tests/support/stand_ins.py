"""Run what was written for real models on a tiny one, with small budgets."""

import re
from unittest import mock

import jspec
from jspec.heads import shipped
from jspec.models import hub
from tests.support.heads import shipping
from tests.support.models import IDLE_LAYERS, deep_checkpoint

IS_REAL_MODEL = re.compile("HuggingFaceTB/|meta-llama/|Qwen/").match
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
    monkeypatch.setattr(
        hub,
        "fetch",
        lambda name, *rest, **more: fetch(deep_checkpoint() if IS_REAL_MODEL(str(name)) else name, *rest, **more),
    )
    monkeypatch.setattr(shipped, "FOLDER", shipping(hub.DEFAULT_TARGET))
    _skip_idle_layers(monkeypatch)
    # With engines of one size, the examples share their compiled programs.
    _after_its_checks(
        monkeypatch, jspec.EngineConfig, lambda _: {"batch_size": 2, "smaller_batches": (), "max_length": 512}
    )
    _after_its_checks(
        monkeypatch, jspec.Settings, lambda settings: {"max_new_tokens": min(settings.max_new_tokens, 12)}
    )


def _skip_idle_layers(monkeypatch):
    """They change no result, and would double the time that each program takes to compile."""
    forward, run = jspec.Model.forward, jspec.DecoderLayer.__call__

    def without_idle_layers(model, *arguments, **options):
        is_deep = IS_REAL_MODEL(model.origin.name) or model.origin.name == str(deep_checkpoint())
        idle = {id(model.layers[index]) for index in IDLE_LAYERS if is_deep}
        with mock.patch.object(
            jspec.DecoderLayer, "__call__", lambda layer, x, *rest: x if id(layer) in idle else run(layer, x, *rest)
        ):
            return forward(model, *arguments, **options)

    monkeypatch.setattr(jspec.Model, "forward", without_idle_layers)


def _after_its_checks(monkeypatch, config_class, changes):
    check = config_class.__post_init__

    def check_and_change(config):
        check(config)
        vars(config).update(changes(config))

    monkeypatch.setattr(config_class, "__post_init__", check_and_change)

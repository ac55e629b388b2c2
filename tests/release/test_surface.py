"""A program written against a release keeps working. write_files.py listed that release's names and flags."""

import contextlib
import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import jspec
from jspec.cli import main

SURFACE = json.loads((Path(__file__).with_name("6d2745a") / "surface.json").read_text())
FOLLOW_THE_TARGET = ("CorpusConfig", "TrainConfig")  # CHANGELOG.md has their upgrade steps.
BY_PLACE = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def assert_takes(function, released):
    now = inspect.signature(function).parameters
    for place, (name, kind, default) in enumerate(released):
        assert name in now, f"{function.__qualname__} lost {name}"
        assert kind not in BY_PLACE or (list(now).index(name), now[name].kind.name) == (place, kind), name
        is_unset = function.__qualname__.startswith(FOLLOW_THE_TARGET) and now[name].default is None
        assert default is None or is_unset or repr(now[name].default) == default, name
    names = {name for name, *_ in released}
    assert [name for name, one in now.items() if name not in names and one.default is one.empty] == []


@pytest.mark.parametrize("name", SURFACE["names"])
def test_a_name_and_its_parameters(name):
    released, value = SURFACE["names"][name], getattr(jspec, name)
    assert name in jspec.__all__
    if "value" in released:
        assert value == released["value"]
    if "parameters" in released:
        assert_takes(value, released["parameters"])
    for method, parameters in released.get("methods", {}).items():
        assert_takes(getattr(value, method), parameters)
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    assert [one for one in released.get("attributes", ()) if one not in fields and not hasattr(value, one)] == []


@pytest.mark.parametrize("line", SURFACE["flags"])
def test_a_commands_flags(line, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    with contextlib.suppress(SystemExit):
        main([*line.split(), "--help"])
    assert "--help" in SURFACE["flags"][line]
    assert set(SURFACE["flags"][line]) <= set(re.findall(r"--[a-z][\w.-]*\w", capsys.readouterr().out))

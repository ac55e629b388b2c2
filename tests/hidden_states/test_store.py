"""Which feature cache a source is given."""

import shutil

import pytest

import jspec
from jspec.hidden_states.local import LocalSource
from jspec.hidden_states.outside import OutsideSource
from jspec.hidden_states.store import feature_cache
from tests.support.paths import ROOT

RELEASE = ROOT / "tests/release/6d2745a"


class Elsewhere(OutsideSource):
    kind = "elsewhere"


@pytest.fixture
def sources():
    target = jspec.load_target(RELEASE / "target", layers=False)
    return LocalSource(target, 64), Elsewhere(target, (0, 1, 2, 3))


@pytest.mark.parametrize("order", [1, -1])
def test_states_from_outside_and_jspecs_own_never_share_a_cache(sources, order, tmp_path):
    folders = [feature_cache(tmp_path, source).folder for source in sources[::order] * 2]
    assert folders[0] == folders[2] != folders[1] == folders[3]


def test_a_cache_with_no_header_serves_only_jspecs_own_pass(sources, tmp_path):
    root = shutil.copytree(RELEASE / "features", tmp_path / "features")
    (stored,), (local, outside) = root.iterdir(), sources
    assert feature_cache(root, outside).folder != stored == feature_cache(root, local).folder

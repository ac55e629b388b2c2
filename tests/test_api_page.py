import ast
import re

import pytest

import jspec
from docs import make_api
from tests.support.paths import ROOT


def test_the_page_is_current_and_has_every_public_name():
    assert (ROOT / "docs/api.md").read_text() == make_api.page(), "Run: python docs/make_api.py"
    assert sorted(" ".join(make_api.SECTIONS.values()).split()) == sorted(jspec.__all__)


@pytest.mark.parametrize("name", sorted(set(jspec.__all__) - make_api.CONSTANTS.keys()))
def test_every_argument_and_field_is_explained(name):
    def unexplained(function, docstring):
        assert docstring, f"{function.name} has no docstring"
        return [one for one in make_api.parameters_of(function) if not re.search(rf"`{one}\b|\b{one}: ", docstring)]

    value = getattr(jspec, name)
    node = make_api.definition(value)
    assert ast.get_docstring(node)
    if isinstance(node, ast.FunctionDef):
        assert unexplained(node, ast.get_docstring(node)) == []
        return
    assert [field.target.id for field, text in make_api.fields_of(value) if not text] == []
    documented = [(one, ast.get_docstring(one)) for one in make_api.methods_of(value)]
    documented += [(one, ast.get_docstring(node)) for one in node.body if getattr(one, "name", "") == "__init__"]
    assert {one.name: missing for one, text in documented if (missing := unexplained(one, text))} == {}

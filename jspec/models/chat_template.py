"""Render a chat template in the Jinja dialect of transformers.

`apply_chat_template` gives the same text, but importing transformers would add 2 to 4 CPU seconds to every command.
"""

import datetime
import functools
import json
from typing import Any, ClassVar

import jinja2.ext
import jinja2.sandbox

from jspec.common.errors import JspecError

# Some templates print today's date, which would change every result from day to day.
PINNED_DATE = datetime.datetime(2024, 7, 26)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in it."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Half of the time to render goes into checking attributes. What is safe depends on types alone."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    extensions = [_GenerationTag, jinja2.ext.loopcontrols]
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    compiled = sandbox.from_string(template, {"raise_exception": _refuse, "strftime_now": PINNED_DATE.strftime})
    compiled.globals = dict(compiled.globals)  # It is copied at every render, which is slow for a ChainMap.
    return compiled


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        return _compiled(template).render({"tools": None, "documents": None} | variables)
    except (jinja2.TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise JspecError(f"The chat template failed: {error}") from None

"""The versions of recording.json, and how the first release named a target in it."""

from jspec.storage.files import Format
from jspec.storage.identity import Fields

FORMAT = Format(1)

_LAYER_FIELDS = "hidden_size mlp_size heads kv_heads head_size rope norm_eps qkv_bias output_bias mlp_bias qk_norm"


def first_layer_text(now: Fields) -> str | None:
    """The `repr` that a layer's config had then, which recordings and feature caches hashed.

    `now` is a model's architecture. None if the layer uses something that was added since.
    """
    names = _LAYER_FIELDS.split()
    # That release kept sequences within a window, where it changes nothing.
    if any(now[name] != now.defaults[name] for name in now.defaults.keys() - {*names, "windows"}):
        return None
    rope = "Rope(theta={theta!r}, kind={kind!r}, scaling={scaling!r})".format(**now["rope"])
    fields = (f"{name}={rope}" if name == "rope" else f"{name}={now[name]!r}" for name in names)
    return f"LayerConfig({', '.join(fields)})"

"""One file for each format that heads are stored in.

Each has `recognises(config)` and `read(files)`. One that jspec exports to also has `READERS`, `write(head,
target)`, which gives a config and tensors, and `LACKS`: for each kind of head that it holds, the `features_of` it that
it cannot express, separated by commas.
"""

from types import ModuleType

from jspec.heads.formats import assistant, dflash, mtp, native, safeailab, specforge, speculators, vllm
from jspec.heads.formats.reading import HeadDescription, HeadFiles

# The first that recognises a config reads it.
FORMATS: dict[str, ModuleType] = {
    "jspec": native,
    "assistant": assistant,
    "speculators": speculators,
    "dflash": dflash,
    "specforge": specforge,
    "vllm": vllm,
    "mtp": mtp,
    "safeailab": safeailab,
}


def format_of(files: HeadFiles) -> str:
    return next(name for name, format in FORMATS.items() if format.recognises(files.config))


def describe_head(files: HeadFiles) -> HeadDescription:
    return FORMATS[format_of(files)].read(files)

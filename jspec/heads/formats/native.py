"""jspec's own format: SafeAILab's, with a `jspec` entry in config.json for what that cannot say."""

from jspec.heads.formats.keys import Keys
from jspec.heads.formats.reading import Config, HeadDescription, HeadFiles


def recognises(config: Config) -> bool:
    return "jspec" in config


def read(files: HeadFiles) -> HeadDescription:
    files.require_known(Keys("jspec", "bias"))
    notes = {key: value for key, value in files.config["jspec"].items() if key != "format_version"}
    return HeadDescription(notes["arch"], notes["options"], files.stated_layer(), files.names, notes)

"""jspec's own layout: SafeAILab's, with a `jspec` entry in config.json for what that cannot say."""

from jspec.heads.formats.keys import Keys
from jspec.heads.formats.shared import Config, HeadDescription, HeadFiles
from jspec.storage.files import check_version

FORMAT_VERSION = 1


def recognises(config: Config) -> bool:
    return "jspec" in config


def read(files: HeadFiles) -> HeadDescription:
    check_version(files.config["jspec"], FORMAT_VERSION, files.folder / "config.json")
    files.require_known(Keys("jspec", "bias"))
    notes = {key: value for key, value in files.config["jspec"].items() if key != "format_version"}
    return HeadDescription(notes["arch"], notes["options"], files.stated_layer(), files.names, notes)

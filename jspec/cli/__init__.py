"""The `jspec` command. Each subcommand is a module with a `main`, imported only when it is used."""

import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from jspec.common.console import say
from jspec.common.errors import JspecError, full_disk_behind, out_of_memory, unknown
from jspec.common.versions import version_of

COMMANDS = {
    "demo": "write a corpus, train a head and measure it, in a few minutes",
    "generate": "answer one prompt",
    "bench": "measure acceptance and speed on a set of prompts",
    "corpus": "make training text, from your data or by having the target write it",
    "inspect": "show a corpus, or what jspec would make of a data file",
    "train": "train a draft head",
    "finetune": "improve a head on your own prompts",
    "export": "write a head for vLLM, SGLang, llama.cpp or OpenVINO, with the commands that serve it",
    "check": "say whether a head will run, here or in an engine, or why it disappoints",
    "run": "run an experiment file",
    "report": "turn results into a page, tables and plots",
    "costs": "time a round by batch size and nodes, so that a report can name the fastest tree",
    "audit": "check that a drafter or verifier is lossless",
    "doctor": "check this machine, and print what a bug report needs",
    "tune": "check the GPU kernels on this card, and refine their block sizes",
    "recordings": "list or clear the recordings that replay uses",
}
USAGE = "usage: jspec COMMAND [options]    (jspec COMMAND --help lists them)\n\n" + "".join(
    f"  {name:<12}{purpose}\n" for name, purpose in COMMANDS.items()
)


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(version_of("jspec") if command == "--version" else USAGE.rstrip())
        return 0
    try:
        if command not in COMMANDS:
            raise unknown("command", command, COMMANDS)
        _configure()
        with out_of_memory(f"running `jspec {command}`", "Use a smaller model or batch, or more devices."):
            status = _module_of(command).main(arguments)
        sys.stdout.flush()  # Its file may be on a full disk.
        return status or 0
    except BrokenPipeError:  # Whatever was reading the output has gone.
        _flush_or_drop_output()
        return 141
    except Exception as error:
        if (message := _message_for(error)) is None:
            raise
        _flush_or_drop_output()
        say(f"Error: {message}")
        return 2
    except KeyboardInterrupt:
        say("Interrupted. What was finished is saved, and the same command goes on from there.")
        return 130


def _module_of(command: str) -> ModuleType:
    if (name := f"jspec.cli.{command}") not in sys.modules:
        importlib.import_module(name)
        gc.freeze()  # What was imported stays. Python would search it for garbage, several times, as it exits.
    return sys.modules[name]


def _message_for(error: Exception) -> str | None:
    """None for a bug, whose traceback is wanted."""
    full = full_disk_behind(error)
    if full and not (isinstance(error, JspecError) and full.partition(",")[0] in str(error)):
        return f"{full}. Make room or choose another folder, and run the command again."
    return str(error) if isinstance(error, JspecError | OSError) else None


def _flush_or_drop_output() -> None:
    """Python would try again as it exits, and print a second error."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _configure() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model can write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    # transformers warns that PyTorch is missing, which jspec does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects, and little garbage.
    from jspec.storage.compile_cache import use_compile_cache

    use_compile_cache()

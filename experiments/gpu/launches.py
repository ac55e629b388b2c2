"""What a compiled program makes the GPU and the host do, from the files that XLA dumps."""

import re
from collections import Counter
from dataclasses import dataclass, replace

from experiments.gpu.hlo_text import Instruction, Program

_NOT_LAUNCHES = (
    "kCommandBuffer",
    "kWhile",
    "kConditional",
    "kSequential",
    "kAsyncStart",
    "kAsyncDone",
    "kDynamicSliceFusion",
)


@dataclass(frozen=True)
class Thunk:
    """One item of XLA's run-time schedule."""

    kind: str
    instruction: Instruction
    in_graph: bool
    times: int  # How often it runs.

    @property
    def is_launch(self):
        """A kernel, or a copy on the device."""
        return self.kind not in _NOT_LAUNCHES

    @property
    def waits_for_device(self):
        """Outside a graph, the host must read a condition back, unless it knows a loop's count."""
        decides = self.kind == "kConditional" or (self.kind == "kWhile" and not _trip_count(self.instruction))
        return decides and not self.in_graph


def read_schedule(dump, untaken=(), outer_loop_once=False):
    """The program and its thunks in order. A conditional is false if its last named scope is in `untaken`."""

    def text(suffix):
        return max(dump.glob(f"*{suffix}"), key=lambda path: path.stat().st_size).read_text()

    program = Program(text("gpu_after_optimizations.txt"))
    times = _times_run(program, untaken, outer_loop_once)
    named = re.findall(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)', text("thunk_metadata.txt"))
    names = {int(number): name for name, number in named}
    # A program that is too short for a CUDA graph is changed by no pass, and is dumped only once.
    sequence = text("thunk_sequence_after_thunk_passes.txt" if any(dump.glob("*thunk_passes.txt")) else "sequence.txt")
    lines = re.findall(r"^( *)(\d+): (k\w+)", sequence, re.MULTILINE)
    thunks, graph_indent = [], None
    for place, (indent, number, kind) in enumerate(lines):
        if graph_indent is not None and len(indent) <= graph_indent:
            graph_indent = None
        # A graph, or a copy inside another thunk, has no instruction. It runs as often as the next thunk does.
        own = kind != "kCommandBuffer" and int(number) in names
        later = (int(line[1]) for line in lines[place:] if line[2] != "kCommandBuffer" and int(line[1]) in names)
        instruction = program.instructions[names[next(later)]]
        instruction = instruction if own else replace(instruction, opcode="", operands=[], bytes=0, attributes="")
        thunks.append(Thunk(kind, instruction, graph_indent is not None, times[instruction.computation]))
        if kind == "kCommandBuffer":
            graph_indent = len(indent)
    return program, [thunk for thunk in thunks if thunk.times]


def _trip_count(loop):
    return int(next(iter(re.findall(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)), 0))


def _times_run(program, untaken, outer_loop_once):
    """For each computation. A loop whose count depends on the data counts as one turn."""
    times = Counter()

    def visit(computation, count):
        times[computation] += count
        for one in program.computations[computation]:
            if one.opcode == "conditional":
                scopes = re.findall(r"if_\w+|cond", one.scope)
                visit(one.called[not (scopes[-2:-1] and scopes[-2] in untaken)], count)
            elif one.opcode == "while":
                turns = 1 if outer_loop_once and computation == program.entry else _trip_count(one) or 1
                for called in one.called[: 1 if _trip_count(one) else 2]:  # The body, and the test if it is needed.
                    visit(called, count * turns)

    visit(program.entry, 1)
    return times

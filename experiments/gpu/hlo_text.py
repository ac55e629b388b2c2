"""Read XLA's optimised program from its text, and estimate the bytes that an instruction moves."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, replace

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"(all-reduce|all-gather|all-to-all|reduce-scatter|collective-(permute|broadcast))(-start)?")
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": -1}  # In place, with the index of the new part's operand.


@dataclass(frozen=True)
class Instruction:
    name: str
    elements: int
    bytes: int
    dims: tuple[int, ...]  # Of its first array.
    opcode: str
    operands: list[str]
    attributes: str  # For a parameter, its number comes first.
    computation: str

    @property
    def scope(self):
        """The path of JAX's named scopes and functions that it came from."""
        return next(iter(re.findall(r'op_name="(.*?)"', self.attributes)), "")

    @property
    def called(self):
        """The computations that it runs. A conditional's are in the order false, true."""
        keys = "calls", "body", "condition", "false_computation", "true_computation", "branch_computations"
        found = [value for key in keys for value in re.findall(rf"\b{key}=(%[\w.-]+|\{{.*?\}})", self.attributes)]
        return re.findall(r"%([\w.-]+)", " ".join(found))


class Program:
    def __init__(self, text):
        self.instructions, self.computations, self.entry = {}, {}, re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1]
        for line in text.splitlines():
            if header := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
                current = header[1]
            elif found := _INSTRUCTION.match(line):
                self._add(current, *found.groups())

    def _add(self, computation, name, shape, opcode, inside, attributes):
        arrays = [(kind, tuple(map(int, re.findall(r"\d+", dims)))) for kind, dims in _ARRAY.findall(shape)]
        parts = [(math.prod(dims), math.prod(dims) * int(re.sub(r"\D", "", kind) or 8) // 8) for kind, dims in arrays]
        dims = arrays[0][1] if arrays else ()
        if "__cublas" in attributes:
            parts = parts[:1]  # The rest is scratch.
        operands = re.findall(r"%([\w.-]+(?:#\d+)?)", inside)
        attributes = inside + attributes if opcode == "parameter" else attributes
        totals = (sum(part[index] for part in parts) for index in range(2))
        self.instructions[name] = whole = Instruction(name, *totals, dims, opcode, operands, attributes, computation)
        self.computations.setdefault(computation, []).append(whole)
        for index, (elements, size) in enumerate(parts):  # An operand can be one member of a tuple.
            member = replace(whole, name=f"{name}#{index}", elements=elements, bytes=size, dims=arrays[index][1])
            self.instructions[member.name] = member

    @property
    def has_collectives(self):
        return any(_COLLECTIVE.fullmatch(one.opcode) for one in self.instructions.values())

    def traffic(self, launch):
        """Bytes read and written, if each element that is needed moves once. Caches on the chip are ignored."""
        operands = [self.instructions[name] for name in launch.operands]
        if launch.opcode == "fusion":
            shares, written = self._fusion(launch)
            by_operand = Counter()
            for operand, share in zip(operands, shares, strict=True):
                by_operand[operand.name] += share
            return sum(min(1, share) * self.instructions[name].bytes for name, share in by_operand.items()), written
        if "gather_path" in launch.scope and launch.opcode == "custom-call":
            return 0, 0  # It moves a few slots of its operands, in place.
        if "grouped_product" in launch.scope and launch.opcode == "custom-call":
            tiles, weights = operands[:2]  # At worst each tile has an expert of its own, and every tile is in use.
            return tiles.bytes + weights.bytes * min(1, tiles.dims[0] / weights.dims[0]), launch.bytes
        if launch.opcode in _WRITES_A_PART:
            return (operands[_WRITES_A_PART[launch.opcode]].bytes,) * 2
        if launch.opcode in _READS_A_PART:
            return launch.bytes, launch.bytes
        return sum({operand.name: operand.bytes for operand in operands}.values()), launch.bytes

    def fills_any(self, launch, sizes):
        """Whether it writes the whole of an array that has one of these numbers of elements."""
        if "tree_attention" in launch.scope and launch.opcode == "custom-call":
            return False  # Its partial results can have a small pool's size by chance.
        names = itertools.takewhile(self.instructions.__contains__, (f"{launch.name}#{n}" for n in itertools.count()))
        arrays = [self.instructions[name] for name in names] if launch.opcode else []
        return any(one.elements in sizes and self.traffic(launch)[1] >= one.bytes for one in arrays)

    def operations(self, launch):
        """The multiplications and additions of its matrix products. Those inside a Pallas kernel are not seen."""
        if launch.opcode == "fusion":
            return sum(map(self.operations, self.computations[launch.called[0]]))
        axes = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', launch.attributes)
        summed = axes and [
            self.instructions[launch.operands[0]].dims[int(axis)] for axis in re.findall(r"\d+", axes[1])
        ]
        return 2 * launch.elements * math.prod(summed) if axes else 0

    def _fusion(self, fusion):
        """The share of each operand that is read, by following the need back from the result, and the bytes written."""
        body = self.computations[fusion.called[0]]
        needed, written, shares = Counter({body[-1].name: body[-1].elements}), fusion.bytes, {}
        for one in reversed(body):
            share = min(1, needed[one.name] / max(one.elements, 1))
            operands = [self.instructions[name] for name in one.operands]
            wanted = [share * operand.elements for operand in operands]
            if one.opcode == "parameter":
                shares[int(re.match(r"\d+", one.attributes)[0])] = share
            elif one.opcode in _READS_A_PART:
                wanted[0] = share * one.elements
            elif one.opcode in _WRITES_A_PART and one.bytes <= written:
                wanted[0], written = 0, written - one.bytes + operands[_WRITES_A_PART[one.opcode]].bytes
            for operand, elements in zip(operands, wanted, strict=True):
                needed[operand.name.partition("#")[0]] += elements
        return [shares[number] for number in sorted(shares)], written

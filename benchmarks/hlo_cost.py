"""What one run of a compiled program costs a v5e chip: the compiler's estimate of its time, and the bytes it moves.

The estimates have not been checked against a chip. Kernels, gathers, scatters, sorts and collectives carry none.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.hlo_text import Computation, Instruction, Module, parse

PEAK_FLOPS = 197e12
"""A v5e's bfloat16 operations a second."""
CLOCK_HERTZ = 1.5e9
"""The clock at which its four 128 x 128 matrix units reach that peak."""
SEND_BYTES_A_SECOND = 2 * 45e9
"""A ring sends on two of the chip's links."""

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_SLICES = ("dynamic-slice", "gather", "slice")
_READ_NOTHING = ("bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple")
_NO_ESTIMATE = 2**62  # the compiler writes a number near the largest int64 when it has none


@dataclass
class Cost:
    """Totals for one chip, with each loop's body counted as often as it runs."""

    cycles: int = 0
    sent_bytes: float = 0
    blocking_bytes: float = 0  # those of `sent_bytes` in synchronous collectives, during which the chip only waits
    read_bytes: float = 0  # from memory, by the operations that compute; a fusion reads each of its operands once
    kernel_calls: Counter[str] = field(default_factory=Counter)  # by the Pallas kernel's name

    @property
    def chip_seconds(self) -> float:
        """Computing, without kernels and without waiting for other chips."""
        return self.cycles / CLOCK_HERTZ

    @property
    def send_seconds(self) -> float:
        """Sending, at the links' full speed."""
        return self.sent_bytes / SEND_BYTES_A_SECOND

    def add(self, other: "Cost", times: int = 1) -> None:
        """Adds what `other` costs when it runs so many times."""
        self.cycles += times * other.cycles
        self.sent_bytes += times * other.sent_bytes
        self.blocking_bytes += times * other.blocking_bytes
        self.read_bytes += times * other.read_bytes
        self.kernel_calls.update({name: times * calls for name, calls in other.kernel_calls.items()})


def program_cost(text: str, run_time_trips: int | None = None, branch: int | None = None) -> Cost:
    """The cost of `lowered.compile().as_text()`.

    Each loop whose count is known only at run time runs `run_time_trips` times. Each conditional takes `branch`
    (0 is false), or by default its dearest.
    """
    module = parse(text)
    return _Reader(module, run_time_trips, branch).total(module.entry)


@dataclass(frozen=True)
class _Reader:
    module: Module
    run_time_trips: int | None
    branch: int | None

    def total(self, computation: Computation) -> Cost:
        total = Cost()
        for instruction in computation.instructions.values():
            if instruction.opcode == "while":
                (body,) = self.module.callees(instruction, "body")
                total.add(self.total(body), self._trips(instruction, computation))
            else:
                total.add(self._once(instruction, computation))
        return total

    def _once(self, instruction: Instruction, within: Computation) -> Cost:
        opcode = instruction.opcode
        if opcode == "conditional":
            return self._conditional(instruction)
        if opcode == "call":
            return self.total(self.module.callees(instruction, "to_apply")[0])
        if opcode.removesuffix("-start") in _COLLECTIVES:
            return self._collective(instruction, within)
        if instruction.find(r'custom_call_target="(\w+)"') == "tpu_custom_call":
            return Cost(kernel_calls=Counter([instruction.name.partition(".")[0]]))
        cost = Cost()
        if opcode == "fusion" or opcode.endswith("-start"):
            for contents in self.module.callees(instruction, "calls"):
                cost.add(self.total(contents))
        if opcode.endswith("-start"):
            cost.blocking_bytes = 0
        # A fusion's estimate covers its contents.
        estimate = int(instruction.find(r'"estimated_cycles":"(\d+)"') or 0)
        cost.cycles = estimate if estimate < _NO_ESTIMATE else 0
        cost.read_bytes = self._read_bytes(instruction, within)
        return cost

    def _read_bytes(self, instruction: Instruction, within: Computation) -> float:
        if instruction.opcode in _READ_NOTHING:
            return 0
        if instruction.opcode in _SLICES:
            return instruction.bytes()
        if instruction.opcode != "fusion":
            return sum(operand.bytes() for operand in within.operands(instruction))
        (contents,) = self.module.callees(instruction, "calls")
        steps, total = contents.instructions.values(), 0.0
        for parameter in (each for each in steps if each.opcode == "parameter"):
            users = [each for each in steps if parameter in contents.operands(each)]
            is_sliced = all(user.opcode in _SLICES for user in users)
            total += min(parameter.bytes(), sum(user.bytes() for user in users)) if is_sliced else parameter.bytes()
        return total

    def _conditional(self, instruction: Instruction) -> Cost:
        attributes = ("branch_computations", "false_computation", "true_computation")
        branches = [each for attribute in attributes for each in self.module.callees(instruction, attribute)]
        if self.branch is not None:
            return self.total(branches[self.branch])
        return max(map(self.total, branches), key=lambda cost: cost.chip_seconds + cost.send_seconds)

    def _collective(self, instruction: Instruction, within: Computation) -> Cost:
        # Each fusion that a collective hides behind repeats it. Channel ids cannot tell: unrelated ones share them.
        in_pieces = "async_collective_fusion_config" in instruction.attributes
        if in_pieces and not any("AsyncCollectiveStart" in each.attributes for each in within.instructions.values()):
            return Cost()
        kind = instruction.opcode.removesuffix("-start")
        if within.name.startswith("all-reduce-scatter"):  # one reduce-scatter, written as an all-reduce and a slice
            kind = "reduce-scatter"
        chips = _group_size(instruction) or self.module.chips
        sent_a_byte = {
            "all-gather": chips - 1,
            "all-reduce": 2 * (chips - 1) / chips,
            "all-to-all": (chips - 1) / chips,
            "collective-permute": 1,
            "reduce-scatter": (chips - 1) / chips,
        }
        sent = sent_a_byte[kind] * sum(operand.bytes() for operand in within.operands(instruction))
        overlaps = in_pieces or instruction.opcode.endswith("-start")
        return Cost(sent_bytes=sent, blocking_bytes=0 if overlaps else sent)

    def _trips(self, loop: Instruction, within: Computation) -> int:
        known = loop.find(r'"known_trip_count":\{"n":"(\d+)"')
        trips = int(known) if known else _fixed_trips(self.module, loop, within)
        if trips is not None:
            return trips
        if self.run_time_trips is None:
            raise ValueError(f"The count of the loop {loop.name} is not in the program. Pass run_time_trips.")
        return self.run_time_trips


def _group_size(collective: Instruction) -> int | None:
    """How many chips take part, from any of the three spellings of `replica_groups`. None means all."""
    listed = collective.find(r"replica_groups=\{\{([\d,]+)\}")
    if listed:
        return len(listed.split(","))
    counted = collective.find(r"replica_groups=\[\d+,(\d+)\]")
    if counted:
        return int(counted)
    on_mesh = re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", collective.attributes)
    if on_mesh:
        sizes = dict(re.findall(r"('\w+')=(\d+)", on_mesh[1]))
        # An axis may be given in part, as 'name':(size before it)size.
        axes = re.findall(r"('\w+')(?::\(\d+\)(\d+))?", on_mesh[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return None


def _fixed_trips(module: Module, loop: Instruction, within: Computation) -> int | None:
    """The count of a loop whose counter goes from one constant to another. Unrolling makes its step more than 1."""
    (condition,), (body,) = module.callees(loop, "condition"), module.callees(loop, "body")
    (initial,) = within.operands(loop)
    if condition.root.find(r"direction=(\w+)") != "LT" or initial.opcode != "tuple":
        return None
    counter, limit = condition.operands(condition.root)
    if counter.opcode != "get-tuple-element":
        return None
    index = int(counter.find(r"index=(\d+)") or 0)
    start = _value(within.operands(initial)[index], within)
    stop = _value(limit, condition)
    step = _value(body.operands(body.root)[index], body, zero_at=index)
    if start is None or stop is None or not step:
        return None
    return max(math.ceil((stop - start) / step), 0)


def _value(instruction: Instruction, within: Computation, zero_at: int | None = None) -> int | None:
    """A sum of integer constants, in which the loop's own state at the index `zero_at` counts as 0. Otherwise None."""
    if instruction.opcode == "constant" and re.fullmatch(r"-?\d+", instruction.arguments):
        return int(instruction.arguments)
    if instruction.opcode == "get-tuple-element" and instruction.find(r"index=(\d+)") == str(zero_at):
        return 0 if within.operands(instruction)[0].opcode == "parameter" else None
    if instruction.opcode not in ("add", "copy", "bitcast"):
        return None
    terms = [_value(operand, within, zero_at) for operand in within.operands(instruction)]
    return None if None in terms else sum(term or 0 for term in terms)

"""The control-flow graph: basic blocks, the order in which to run them, and which registers are live."""

from collections import defaultdict
from dataclasses import dataclass, field

from .instruction import Gate
from .threads import Step


@dataclass(slots=True)
class Operation:
    text: str
    step: Step
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    uses_memory: bool
    last_uses: tuple[int, ...] = ()


@dataclass(eq=False, repr=False)
class BasicBlock:
    """Operations that threads run straight through, or else a gate at which they wait.

    Threads go on to `taken` where the `condition` slot is true, and otherwise to `next`. None ends them.
    """

    operations: list[Operation] = field(default_factory=list)
    label: str = ""
    gate: Gate | None = None
    gate_text: str = ""
    condition: int | None = None
    taken: "BasicBlock | None" = None
    next: "BasicBlock | None" = None
    final_reads: set[int] = field(default_factory=set)  # by the gate or the branch

    rank: int = 0
    inputs: set[int] = field(default_factory=set)  # read before they are written
    outputs: set[int] = field(default_factory=set)  # written, and not private to one block
    live_in: set[int] = field(default_factory=set)
    live_out: set[int] = field(default_factory=set)

    @property
    def successors(self) -> list["BasicBlock"]:
        return [block for block in (self.taken, self.next) if block]


def analyse(entry: BasicBlock) -> None:
    """Fills in the rank and the register sets of every block that `entry` reaches."""
    blocks = _reverse_postorder(entry)
    for block in blocks:
        block.taken, block.next = _skip_to_exit(block.taken), _skip_to_exit(block.next)
    _rank(blocks)
    _find_live_registers(blocks)


def _skip_to_exit(block: BasicBlock | None) -> BasicBlock | None:
    """None for a bare `ret`: a branch to it then ends its threads at once, so that the rest count as all threads."""
    return block if block and (block.operations or block.successors) else None


def _reverse_postorder(entry: BasicBlock) -> list[BasicBlock]:
    order = []
    seen = {entry}
    path = [(entry, iter(entry.successors))]
    while path:
        successor = next((block for block in path[-1][1] if block not in seen), None)
        if successor:
            seen.add(successor)
            path.append((successor, iter(successor.successors)))
        else:
            order.append(path.pop()[0])
    return order[::-1]


def _rank(blocks: list[BasicBlock]) -> None:
    """Ranks blocks topologically, with each loop ahead of all that follows it, whatever their order in the text.

    Running the lowest rank first then makes threads reconverge wherever paths join.
    """
    position = {block: index for index, block in enumerate(blocks)}
    predecessors = defaultdict(list)
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)

    enclosing_headers: dict[BasicBlock, list[int]] = defaultdict(list)
    for header in blocks:
        body: set[BasicBlock] = set()
        frontier = list(predecessors[header])
        while frontier:
            block = frontier.pop()
            if block not in body and position[block] > position[header]:
                body.add(block)
                enclosing_headers[block].append(position[header])
                frontier += predecessors[block]

    for rank, block in enumerate(sorted(blocks, key=lambda block: [*enclosing_headers[block], position[block]])):
        block.rank = rank


def _find_live_registers(blocks: list[BasicBlock]) -> None:
    for block in blocks:
        for operation in block.operations:
            block.inputs |= set(operation.reads) - block.outputs
            block.outputs.update(operation.writes)
        block.inputs |= block.final_reads - block.outputs

    changed = True
    while changed:
        changed = False
        for block in reversed(blocks):
            # A lone successor's set is shared, since every mma and shuffle makes two such blocks.
            needs = [successor.live_in for successor in block.successors]
            block.live_out = needs[0] if len(needs) == 1 else set().union(*needs)
            live_in = block.inputs | (block.live_out - block.outputs)
            changed |= live_in != block.live_in
            block.live_in = live_in

    crossing = set().union(*(block.inputs for block in blocks))
    for block in blocks:
        block.outputs &= crossing
        live = block.live_out | block.final_reads
        for operation in reversed(block.operations):
            operation.last_uses = tuple({*operation.reads, *operation.writes} - live)
            live.difference_update(operation.writes)
            live.update(operation.reads)

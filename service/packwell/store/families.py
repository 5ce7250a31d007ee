"""Groups one cache's registrations by the entries that they have in common.

A block is all the entries that have exactly the same users, and a family all the users that blocks
connect. So a thousand fine-tunes are one family: a block for the base, and each one's own bytes.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from typing import NamedTuple

from packwell.cache.usage import bytes_saved


@dataclass(eq=False)
class Block:
    """All the entries that have exactly the same users."""

    users: int
    entries: int = 0
    bytes: int = 0


class Share(NamedTuple):
    """What one registration reads: blocks with others, and entries of its own."""

    blocks: Sequence[Block]
    shared_bytes: int
    own_bytes: int


@dataclass(eq=False)
class Family:
    """All the registrations that blocks connect."""

    members: dict[int, Share] = field(default_factory=dict)
    """By serial."""
    blocks: dict[Block, None] = field(default_factory=dict)
    bytes_saved: int = 0

    @property
    def shared_bytes(self) -> int:
        return sum(block.bytes for block in self.blocks)

    @property
    def own_bytes(self) -> int:
        return sum(share.own_bytes for share in self.members.values())


def families_of(keys: Mapping[int, Sequence[str]], sizes: Mapping[str, int]) -> Iterator[Family]:
    """Yield the families of some registrations, given the `sizes` of their entries.

    `keys` has the entry of each layer and table of each serial, so tied layers repeat one.
    """
    users = Counter(chain.from_iterable(map(set, keys.values())))
    is_shared = {key for key, count in users.items() if count > 1}.__contains__
    # Fine-tunes mostly share the same entries, so the rest works on a few groups of them.
    alike = defaultdict[tuple[str, ...], list[int]](list)
    for serial, held in keys.items():
        alike[tuple(filter(is_shared, held))].append(serial)
    loners = [((), [serial]) for serial in alike.pop((), ())]
    groups = [*alike.items(), *loners]
    readers = defaultdict[str, list[int]](list)
    for number, (shared, _) in enumerate(groups):
        for key in dict.fromkeys(shared):
            readers[key].append(number)

    blocks: dict[tuple[int, ...], Block] = {}
    for key, numbers in readers.items():
        block = blocks.setdefault(tuple(numbers), Block(users[key]))
        block.entries, block.bytes = block.entries + 1, block.bytes + sizes[key]
    blocks_of: list[list[Block]] = [[] for _ in groups]
    for sharers, block in blocks.items():
        for number in sharers:
            blocks_of[number].append(block)

    size_of = sizes.__getitem__
    for component in _components(len(groups), list(blocks)):
        family, references = Family(), Counter[str]()
        for number in component:
            (shared, serials), read = groups[number], blocks_of[number]
            family.blocks |= dict.fromkeys(read)
            for key in shared:
                references[key] += len(serials)
            shared_bytes = sum(block.bytes for block in read)
            for serial in serials:
                own = list(filterfalse(is_shared, keys[serial]))
                family.members[serial] = Share(read, shared_bytes, sum(map(size_of, set(own))))
                references.update(own)
        family.bytes_saved = sum(bytes_saved(sizes[key], n) for key, n in references.items())
        yield family


def _components(count: int, links: Sequence[Sequence[int]]) -> list[list[int]]:
    """Group the numbers below `count` into the sets that `links` connect, by union-find."""
    parents = list(range(count))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    for first, *others in links:
        for other in others:
            parents[root(other)] = root(first)
    components = defaultdict[int, list[int]](list)
    for number in range(count):
        components[root(number)].append(number)
    return list(components.values())

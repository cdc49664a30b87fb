"""Place buffers in one memory arena, so that two share bytes only if they are never needed at the same time."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

ALIGNMENT = 16
_MAX_PAIRS = 1_000_000  # With more pairs of buffers live at once, `plan` falls back to the faster best fit.


@dataclass(frozen=True)
class Buffer:
    size: int
    first: int  # The step that writes it.
    last: int  # The last step that reads it.


# By buffer indices (output, input): the output may overlap the input if it starts at least this many bytes before it.
OverlapOffsets = Mapping[tuple[int, int], int]


@dataclass(frozen=True)
class Arena:
    size: int
    offsets: list[int]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def plan(buffers: Sequence[Buffer], overlap_offsets: OverlapOffsets) -> Arena:
    """Place the largest buffer first, each where it grows the arena least, at either end."""
    if (conflicts := _conflicts(buffers)) is None:
        return _best_fit(buffers)
    sizes, offsets = [aligned(each.size) for each in buffers], dict[int, int]()
    low = high = 0
    for index in sorted(range(len(buffers)), key=lambda index: (-sizes[index], buffers[index].first)):
        size, forbidden = sizes[index], []
        for other in (other for other in conflicts[index] if other in offsets):
            before = min(size, aligned(overlap_offsets.get((index, other), size)))
            after = min(sizes[other], aligned(overlap_offsets.get((other, index), sizes[other])))
            forbidden.append((offsets[other] - before, offsets[other] + after))
        above = below = low
        for start, end in sorted(forbidden):
            above = end if start < above < end else above
        for start, end in sorted(forbidden, key=lambda each: -each[1]):
            below = start if start < below < end else below
        offsets[index] = min(above, below, key=lambda offset: max(high, offset + size) - min(low, offset))
        low, high = min(low, offsets[index]), max(high, offsets[index] + size)
    return Arena(high - low, [offsets[index] - low for index in range(len(buffers))])


def _conflicts(buffers: Sequence[Buffer]) -> list[list[int]] | None:
    """Return, for each buffer, the others that are live at the same time. None if there are too many pairs."""
    conflicts: list[list[int]] = [[] for _ in buffers]
    live: list[int] = []
    pairs = 0
    for index in sorted(range(len(buffers)), key=lambda index: buffers[index].first):
        live = [other for other in live if buffers[other].last >= buffers[index].first]
        if (pairs := pairs + len(live)) > _MAX_PAIRS:
            return None
        for other in live:
            conflicts[other].append(index)
        conflicts[index] += live
        live.append(index)
    return conflicts


def _best_fit(buffers: Sequence[Buffer]) -> Arena:
    """Place buffers in execution order, each in the smallest free block that holds it."""
    allocated, freed = defaultdict(list), defaultdict(list)
    for index, each in enumerate(buffers):
        allocated[each.first].append(index)
        freed[each.last].append(index)
    offsets, free, high = [0] * len(buffers), list[tuple[int, int]](), 0
    for step in sorted({*allocated, *freed}):
        for index in allocated[step]:
            size = aligned(buffers[index].size)
            place = bisect_left(free, (size, 0))
            if place == len(free):
                offsets[index], high = high, high + size
            else:
                block, offsets[index] = free.pop(place)
                if block > size:
                    insort(free, (block - size, offsets[index] + size))
        for index in freed[step]:
            insort(free, (aligned(buffers[index].size), offsets[index]))
    return Arena(high, offsets)

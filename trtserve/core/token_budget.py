"""Which rows of different lengths are worth a shared run, given that all are padded to the longest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class TokenBudget:
    max_tokens: int  # Of a batch, with its padding. A longer request runs alone.
    max_padding: int  # The most padding tokens that one more request may add to a batch.

    def fits(self, rows: int, length: int) -> bool:
        return rows * length <= self.max_tokens

    def is_worth_padding(self, rows: int, length: int, more_rows: int, their_length: int) -> bool:
        shorter_rows = rows if length < their_length else more_rows
        return shorter_rows * abs(length - their_length) <= self.max_padding

    def groups(self, lengths: Sequence[int], max_rows: int) -> Iterator[list[int]]:
        """Cut one request's rows into batches. It yields their indexes, from the shortest row to the longest."""
        group: list[int] = []
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            rows, length = len(group), lengths[index]
            has_room = rows < max_rows and self.fits(rows + 1, length)
            if group and not (has_room and self.is_worth_padding(rows, lengths[group[-1]], 1, length)):
                yield group
                group = []
            group.append(index)
        yield group


# On a CPU, a run's pass over the weights takes as long as about 7 tokens. A row that is left out may join the next
# batch, so only less padding than that pays. Batches of more tokens are no faster for each.
CPU_BUDGET = TokenBudget(512, 3)
GPU_BUDGET = TokenBudget(16384, 512)  # A GPU is mostly idle in a small run. These were not measured on one.

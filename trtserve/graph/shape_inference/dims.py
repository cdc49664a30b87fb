"""Arithmetic on symbolic dimensions, which are products of symbols, such as 12 * batch * length."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce


@dataclass(frozen=True)
class SymbolicProduct:
    coefficient: int
    symbols: tuple[str, ...]

    def __str__(self) -> str:
        return "*".join(self.symbols if self.coefficient == 1 else (str(self.coefficient), *self.symbols))


Dim = int | SymbolicProduct
Dims = tuple[Dim, ...]

# All other symbols are lowercase, so a search for this letter finds the batch in any expression.
_BATCH_SYMBOL = "B"
BATCH = SymbolicProduct(1, (_BATCH_SYMBOL,))
_LONGEST_EXPRESSION = 200


def symbol(name: str) -> SymbolicProduct:
    return SymbolicProduct(1, (name,))


def opaque(operation: str, *operands: Dim) -> SymbolicProduct:
    """Return a symbol for a result that is not a product. It equals only itself, and records if it uses the batch."""
    text = f"{operation.lower()}({','.join(map(str, operands))})"
    if len(text) > _LONGEST_EXPRESSION:  # A deep network would otherwise double the text at each layer.
        text = f"expression({hash(text)},{_BATCH_SYMBOL if _BATCH_SYMBOL in text else ''})"
    return symbol(text)


def _term(dim: Dim) -> SymbolicProduct:
    return dim if isinstance(dim, SymbolicProduct) else SymbolicProduct(dim, ())


def _dim(coefficient: int, symbols: Iterable[str]) -> Dim:
    ordered = tuple(sorted(symbols))
    return SymbolicProduct(coefficient, ordered) if ordered and coefficient else coefficient


def multiply(left: Dim, right: Dim) -> Dim:
    a, b = _term(left), _term(right)
    return _dim(a.coefficient * b.coefficient, a.symbols + b.symbols)


def product(dims: Iterable[Dim]) -> Dim:
    one: Dim = 1
    return reduce(multiply, dims, one)


def add(left: Dim, right: Dim) -> Dim:
    if left == 0 or right == 0:
        return right if left == 0 else left
    a, b = _term(left), _term(right)
    return _dim(a.coefficient + b.coefficient, a.symbols) if a.symbols == b.symbols else opaque("add", left, right)


def distance(start: Dim, end: Dim) -> int | None:
    """Return `k` if `end` was computed as the symbolic `start` plus the number `k`, or else None."""
    name = re.escape(str(start))
    found = re.fullmatch(rf"add\((?:{name},(\d+)|(\d+),{name})\)", str(end))
    return int(found[1] or found[2]) if found and not isinstance(start, int) else None


def divide_exactly(left: Dim, right: Dim) -> Dim | None:
    """Return the quotient if it is an integer for every value of the symbols, or else None."""
    a, b = _term(left), _term(right)
    if b.coefficient == 0 or a.coefficient % b.coefficient or Counter(b.symbols) - Counter(a.symbols):
        return None
    return _dim(a.coefficient // b.coefficient, (Counter(a.symbols) - Counter(b.symbols)).elements())


def show(shape: Iterable[Dim]) -> str:
    return f"[{', '.join(str(dim) if isinstance(dim, int) else '?' for dim in shape)}]"


def surely_differ(left: Dim, right: Dim) -> bool:
    a, b = _term(left), _term(right)
    return a.symbols == b.symbols and a.coefficient != b.coefficient


def is_size(dim: Dim) -> bool:
    """Whether the dimension is never negative. An opaque result, such as a difference, may be."""
    term = _term(dim)
    return term.coefficient >= 0 and not any("(" in name for name in term.symbols)


def mentions_batch(dim: Dim) -> bool:
    return isinstance(dim, SymbolicProduct) and any(_BATCH_SYMBOL in name for name in dim.symbols)


def is_data_dependent(dim: Dim) -> bool:
    """Whether the dimension depends on a value known only at run time, such as the count of a NonZero."""
    return re.search(r"\bu\d", str(dim)) is not None


def per_row(dim: Dim) -> Dim | None:
    """Return `k` if the dimension is `k` times the batch and `k` does not depend on the batch, or else None."""
    rest = divide_exactly(dim, BATCH) if mentions_batch(dim) else None
    return None if rest is None or mentions_batch(rest) else rest

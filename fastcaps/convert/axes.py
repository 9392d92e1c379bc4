"""Names for the axes of other people's tensors, and the namings that a shape allows.

The letters are the paper's: B samples, I inputs of size K, J outputs of size D.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, permutations
from operator import mul

from torch import Tensor


@dataclass(frozen=True)
class Axes:
    """Reshaped to `sizes` (or as it is, if None), a tensor has one axis per letter of `order`."""

    order: str
    sizes: tuple[int, ...] | None

    def read(self, tensor: Tensor, wanted: str) -> Tensor:
        """Returns `tensor` with the `wanted` axes; those that it lacks have size 1."""
        if self.sizes is not None:
            tensor = tensor.reshape(self.sizes)
        tensor = permuted(tensor, self.order, wanted)
        for position, letter in enumerate(wanted):
            if letter not in self.order:
                tensor = tensor.unsqueeze(position)
        return tensor

    def label(self, shape: Sequence[int]) -> str:
        """Spells the axes of a real shape, as in `1 I K (J·D)`."""
        if self.sizes is None:
            return " ".join(self.order)
        # Any batch size but 1 tells the batch axis from an axis of size 1.
        sizes = [2 if size == -1 else size for size in self.sizes]
        shape = [math.prod(sizes) // -math.prod(shape) if size == -1 else size for size in shape]
        letters = [*zip(self.order, _spans(sizes), strict=True)]
        words = []
        for start, end in _spans(shape):
            if start == end:
                inside = [name for name, span in letters if span == (start, end)][:1]
                letters = [(name, span) for name, span in letters if name not in inside]
            else:
                inside = [name for name, (a, b) in letters if a < b and a < end and start < b]
            words.append(f"({'·'.join(inside)})" if len(inside) > 1 else "".join(inside) or "1")
        return " ".join(words)


def permuted(tensor: Tensor, order: str, wanted: str) -> Tensor:
    return tensor.permute([order.index(letter) for letter in wanted if letter in order])


def factor_pairs(count: int) -> list[tuple[int, int]]:
    small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]
    return [(n, count // n) for n in sorted({*small, *(count // n for n in small)})]


def namings(shape: Sequence[int], sizes: Mapping[str, int]) -> Iterator[Axes]:
    """Every order of the letters such that each axis of `shape` is a run of whole letters."""
    if math.prod(shape) != math.prod(sizes.values()):
        return
    seen = set()
    for order in permutations(sizes):
        ordered = tuple(sizes[letter] for letter in order)
        # Where a letter of size 1 stands makes no difference.
        key = tuple(letter for letter in order if sizes[letter] > 1)
        if key not in seen and boundaries(shape) <= boundaries(ordered):
            seen.add(key)
            yield Axes("".join(order), ordered)


def boundaries(shape: Sequence[int]) -> set[int]:
    """The places at which the axes cut up a tensor's elements."""
    return set(accumulate(shape, mul, initial=1))


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    ends = list(accumulate(shape, mul, initial=1))
    return [(ends[axis], ends[axis + 1]) for axis in range(len(shape))]

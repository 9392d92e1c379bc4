"""The sizes that routing is measured at: named ones, a user's own, and random ones."""

import math
import random
from dataclasses import dataclass

KINDS = ("dense", "shared", "votes")
MAX_ELEMENTS = 1 << 40
_RANDOM_ELEMENTS = (512 << 20) // 4


@dataclass(frozen=True)
class Shape:
    """`B` samples route `I` capsules of size `K` to `J` of size `D`.

    The weights are `dense` or `shared`; with `votes` there are none, and `K` is 1.
    """

    kind: str
    B: int
    I: int
    J: int
    K: int
    D: int

    def __str__(self) -> str:
        K = () if self.kind == "votes" else (self.K,)
        return f"{self.kind}:" + ",".join(map(str, (self.B, self.I, self.J, *K, self.D)))

    @classmethod
    def parse(cls, text: str) -> "Shape":
        kind, _, numbers = text.partition(":")
        sizes = [int(size) if size.strip().isdecimal() else 0 for size in numbers.split(",")]
        if kind == "votes":
            sizes.insert(-1, 1)
        if kind not in KINDS or len(sizes) != 5 or min(sizes) < 1:
            raise ValueError(
                f"{text!r} is no shape: expected dense:B,I,J,K,D or shared:B,I,J,K,D or "
                "votes:B,I,J,D, with positive sizes"
            )
        shape = cls(kind, *sizes)
        if shape.largest_tensor > MAX_ELEMENTS:
            raise ValueError(f"{text} needs a tensor of more than 2**40 elements")
        return shape

    @property
    def largest_tensor(self) -> int:
        """The elements of the votes, the inputs or the weights."""
        weights = self.J * self.D * self.K * (self.I if self.kind == "dense" else 1)
        return max(self.B * self.I * max(self.J * self.D, self.K), weights)


WORKLOADS = {
    "mnist": Shape("dense", 128, 1152, 10, 8, 16),
    "cifar10": Shape("dense", 128, 2048, 10, 8, 16),
    "single": Shape("dense", 1, 1152, 10, 8, 16),
    "tiny": Shape("dense", 16, 16, 10, 8, 16),
    "classes100": Shape("dense", 16, 2560, 100, 8, 32),
    "points": Shape("dense", 8, 1024, 64, 16, 64),
    "interests": Shape("dense", 256, 50, 4, 64, 64),
    "text": Shape("shared", 25, 1552, 20, 16, 16),
    "segment": Shape("votes", 32768, 16, 16, 1, 8),
}


def random_shapes(count: int, seed: int) -> list[Shape]:
    """Log-uniform sizes, each kind in turn, with no float32 tensor above 512 MB."""
    generator = random.Random(seed)

    def draw(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    shapes: list[Shape] = []
    while len(shapes) < count:
        kind = KINDS[len(shapes) % len(KINDS)]
        K = 1 if kind == "votes" else draw(2, 128)
        shape = Shape(kind, draw(1, 4096), draw(8, 100_000), draw(2, 1000), K, draw(2, 128))
        if shape.largest_tensor < _RANDOM_ELEMENTS:
            shapes.append(shape)
    return shapes

"""All that is needed to stand in for one layer: where its axes are, and how it routes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastcaps.convert.axes import Axes, permuted
from fastcaps.convert.rule import Rule


def lookup(module: nn.Module, path: str) -> Any:
    """Follows a dotted path, finding also what DataParallel or functional_call has put there."""
    found = module
    for name in path.split(".") if path else []:
        found = getattr(found, name)
    return found


@dataclass(frozen=True)
class Held:
    """A tensor of the layer or of one of its children."""

    name: str
    shape: tuple[int, ...]
    axes: Axes

    def read(self, module: nn.Module, wanted: str) -> Tensor:
        return self.axes.read(lookup(module, self.name), wanted)


@dataclass(frozen=True)
class Output:
    """The shape of a layer's result, with -1 for the axis that grows with the batch."""

    shape: tuple[int, ...]
    axes: Axes
    # Callers may rely on the strides, to take a view.
    memory_order: tuple[int, ...]
    # A bare squeeze() gives a batch of one another shape.
    single_shape: tuple[int, ...]

    def write(self, v: Tensor) -> Tensor:
        result = permuted(v, "BJD", self.axes.order)
        if v.shape[0] == 1:
            return result.reshape(self.single_shape).contiguous()
        result = result.reshape(self.shape).permute(self.memory_order).contiguous()
        return result.permute([self.memory_order.index(axis) for axis in range(len(self.shape))])


@dataclass(frozen=True)
class Convention:
    """Without a weight the input holds the votes. In `sample_shape`, -1 allows any size."""

    sizes: dict[str, int]
    sample_shape: tuple[int, ...]
    input: Axes
    output: Output
    weight: Held | None
    prior: Held | None = None
    bias: Held | None = None
    rule: Rule = field(default_factory=Rule)

    @property
    def shared(self) -> bool:
        return self.weight is not None and "I" not in self.weight.axes.order

    def accepts(self, x: object) -> bool:
        if not isinstance(x, Tensor) or x.dim() != len(self.sample_shape) + 1:
            return False
        for axis, size in enumerate(self.sample_shape):
            if size != -1 and x.shape[axis + 1] != size:
                return False
        return True

    def operands(self, module: nn.Module, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The input and the weight as fastcaps lays them out."""
        if self.weight is None:
            return self.input.read(x, "BIJD"), None
        return self.input.read(x, "BIK"), self.weight.read(module, "JDK" if self.shared else "IJDK")

    def votes(self, module: nn.Module, x: Tensor) -> Tensor:
        u, weight = self.operands(module, x)
        if weight is None:
            return u
        return torch.einsum("bik,jdk->bijd" if self.shared else "bik,ijdk->bijd", u, weight)

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        u, weight = self.operands(module, x)
        prior = bias = None
        # A tensor that is a plain attribute stays behind when its module moves.
        if self.prior is not None:
            prior = self.prior.read(module, "IJ").to(u.device)
        if self.bias is not None:
            bias = self.bias.read(module, "JD").to(u.device)
            bias = bias.expand(self.sizes["J"], self.sizes["D"])
        v = self.rule.route(u, weight, prior, bias)
        # Under autocast, hand-written layers return their weights' precision.
        return self.output.write(v.to(u.dtype if weight is None else weight.dtype))

"""The first stage of recognition: which axis is which."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from fastcaps.convert.axes import Axes, boundaries, factor_pairs, namings
from fastcaps.convert.convention import Convention, Held, Output
from fastcaps.convert.probe import Probe
from fastcaps.convert.sandbox import Undecided

_BATCH = 3
_TINY = 1e-4


def sizes_fit(
    input_shape: Sequence[int], output_shape: Sequence[int], tensor_sizes: Sequence[int]
) -> bool:
    """Whether the numbers of elements allow routing at all. This spares most modules a probe."""
    if len(input_shape) < 2 or 0 in (*input_shape, *output_shape):
        return False
    inputs = math.prod(input_shape[1:])
    outputs, rest = divmod(math.prod(output_shape), input_shape[0])
    if rest:
        return False
    if len(input_shape) > 3 and inputs > outputs and inputs % outputs == 0:
        return True
    return any(n and n % outputs == 0 and inputs % (n // outputs) == 0 for n in tensor_sizes)


def find_layouts(probe: Probe, used: Sequence[str]) -> list[Convention]:
    """The layouts under which the module's output follows the sum of its votes.

    On a tiny input, with no prior and no bias, every variant couples uniformly and squashes
    without changing a sign. So the signs reveal the layout before any option is known.
    """
    found = []
    x = _TINY * probe.normal(_BATCH, *probe.sample_shape)
    other_shapes = [probe.run(x[:batch]).shape for batch in (1, 2)]
    for weight in (*used, None):
        probe.draw({name: 0.0 for name in used if name != weight})
        output = probe.run(x)
        for layout in _layouts(probe, weight, output, *other_shapes):
            signs = layout.output.write(layout.votes(probe.module, x).sum(1)).sign()
            if (signs == output.sign()).double().mean() > 0.9:
                found.append(layout)
        if found:
            return sorted(found, key=lambda c: (_merged_axes(c), c.input.order))
    raise Undecided("its output doesn't follow the sum of votes under any known layout")


def with_prior_and_bias(
    probe: Probe, layout: Convention, names: Sequence[str]
) -> Iterator[Convention]:
    """Every way for the named tensors to be the layer's prior and its bias."""
    if not names:
        yield layout
        return
    shape = tuple(probe.tensors[names[0]].shape)
    for role, choices in (("prior", ("IJ", "J", "I")), ("bias", ("JD", "J", "D", ""))):
        if getattr(layout, role) is None:
            for letters in choices:
                for axes in namings(shape, {letter: layout.sizes[letter] for letter in letters}):
                    filled = replace(layout, **{role: Held(names[0], shape, axes)})  # type: ignore[arg-type]
                    yield from with_prior_and_bias(probe, filled, names[1:])


def _layouts(
    probe: Probe,
    weight: str | None,
    output: Tensor,
    single_shape: Sequence[int],
    pair_shape: Sequence[int],
) -> Iterator[Convention]:
    if len(pair_shape) != output.dim() or math.prod(single_shape) * _BATCH != output.numel():
        return
    shape = tuple(a if a == b else -1 for a, b in zip(output.shape, pair_shape, strict=True))
    if shape.count(-1) != 1:
        return
    memory_order = tuple(sorted(range(output.dim()), key=lambda axis: -output.stride()[axis]))
    for J, D in factor_pairs(output.numel() // _BATCH):
        for axes in namings(output.shape, {"B": _BATCH, "J": J, "D": D}):
            written = Output(shape, _any_batch(axes), memory_order, tuple(single_shape))
            for sizes, read, held in _operands(probe, weight, J, D):
                yield Convention(sizes, probe.sample_shape, read, written, held)


def _operands(
    probe: Probe, weight: str | None, J: int, D: int
) -> Iterator[tuple[dict[str, int], Axes, Held | None]]:
    count = math.prod(probe.sample_shape)
    if weight is None:
        sizes = {"I": count // (J * D), "J": J, "D": D}
        if sizes["I"] > 1:
            for axes in _sample_namings(probe.sample_shape, sizes):
                yield sizes, axes, None
        return
    shape = tuple(probe.tensors[weight].shape)
    for I, K in factor_pairs(count)[1:]:
        sizes = {"I": I, "J": J, "D": D, "K": K}
        for held in (*namings(shape, sizes), *namings(shape, {"J": J, "D": D, "K": K})):
            for axes in _sample_namings(probe.sample_shape, {"I": I, "K": K}):
                yield sizes, axes, Held(weight, shape, held)


def _sample_namings(shape: Sequence[int], sizes: dict[str, int]) -> Iterator[Axes]:
    """Besides the usual namings, those in which the inputs fill several axes, as in an image."""
    for axes in namings([math.prod(shape)], sizes):
        assert axes.sizes is not None
        real, named = boundaries(shape), boundaries(axes.sizes)
        if real <= named or (named <= real and 1 not in axes.sizes):
            yield Axes("B" + axes.order, (-1, *axes.sizes))


def _any_batch(axes: Axes) -> Axes:
    assert axes.sizes is not None
    sizes = zip(axes.order, axes.sizes, strict=True)
    return Axes(axes.order, tuple(-1 if letter == "B" else size for letter, size in sizes))


def _merged_axes(layout: Convention) -> int:
    """Of layouts that behave alike, the one that splits and merges least is what was meant."""
    pairs = [(layout.sample_shape, layout.input), (layout.output.shape, layout.output.axes)]
    if layout.weight is not None:
        pairs.append((layout.weight.shape, layout.weight.axes))
    return sum(
        len(boundaries([*map(abs, shape)]) ^ boundaries([*map(abs, axes.sizes or ())]))
        for shape, axes in pairs
    )

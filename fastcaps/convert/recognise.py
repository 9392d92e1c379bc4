"""Finds the convention of one module: first its layout, then its rule, then the proof."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fastcaps.convert.axes import Axes
from fastcaps.convert.convention import Convention
from fastcaps.convert.layouts import find_layouts, sizes_fit, with_prior_and_bias
from fastcaps.convert.probe import Probe, held_tensors
from fastcaps.convert.rule import Rule
from fastcaps.convert.sandbox import Undecided, float64_on_cpu
from fastcaps.convert.trace import Call
from fastcaps.convert.verify import FIRST_TRIAL, Observation, agree, further_trials

_PASSES = (3, 4, 2, 1, 5, 6, 7, 8, 9, 10)
_SOFTMAXES = (("outputs", False), ("inputs", False), ("outputs", True))
_SQUASHES = ("vectors", "capsules", "elements")


def recognise(module: nn.Module, call: Call) -> tuple[Convention, float]:
    """The module's convention and the largest difference in outputs seen, or raises Undecided."""
    if call.input_shape is None:
        raise Undecided("it is called with something other than one floating-point tensor")
    if call.output_shape is None:
        raise Undecided("it returns something other than one floating-point tensor")
    tensors = held_tensors(module).values()
    if any(is_lazy(tensor) for tensor in tensors):
        raise Undecided("its lazy parameters are not initialised yet")
    if not sizes_fit(call.input_shape, call.output_shape, [t.numel() for t in tensors]):
        raise Undecided("the shapes of its input, weights and output fit no known layout")
    with float64_on_cpu(), torch.no_grad():
        probe = Probe(module, call)
        used = probe.used_tensors()
        if len(used) > 3:
            raise Undecided("it has more parameters than a weight, a prior and a bias")
        layouts = find_layouts(probe, used)
        try:
            return _search(probe, layouts, used)
        except Undecided as doubt:
            doubt.resembles_routing |= layouts[0].weight is not None and call.softmaxes > 0
            raise


def _search(
    probe: Probe, layouts: Sequence[Convention], used: Sequence[str]
) -> tuple[Convention, float]:
    weight = layouts[0].weight
    others = [name for name in used if weight is None or name != weight.name]
    deviations = _calibrate(probe, layouts[0], others)
    first_doubt = None
    for routed in _matching_rules(probe, layouts, deviations):
        try:
            return _verify(probe, routed, others, deviations | dict.fromkeys(others, 0.5))
        except Undecided as doubt:
            first_doubt = first_doubt or Undecided(
                f"it is close to dynamic routing, but {doubt}", resembles_routing=True
            )
    raise first_doubt or Undecided(
        f"it sums votes, but by no known rule of up to {max(_PASSES)} passes: "
        "its update, its softmax or its squash differs"
    )


def _calibrate(probe: Probe, layout: Convention, others: Sequence[str]) -> dict[str, float]:
    """Deviations, with "" for the input, that make the outputs long enough to steer the routing."""
    scaled = "" if layout.weight is None else layout.weight.name
    unit_votes = 1 / math.sqrt(layout.sizes["D"] * layout.sizes.get("K", 1))
    deviations = {"": 1.0, **dict.fromkeys(others, 0.0), scaled: unit_votes}
    for _ in range(12):
        probe.draw(deviations)
        output = probe.run(deviations[""] * probe.normal(2, *probe.sample_shape))
        # Whichever axis is squashed, a mean square of 1 / (its size) would be saturation.
        if output.square().mean() * max(layout.sizes["J"], layout.sizes["D"]) > 0.2:
            break
        deviations[scaled] *= 1.7
    return deviations


def _matching_rules(
    probe: Probe, layouts: Sequence[Convention], deviations: dict[str, float]
) -> Iterator[Convention]:
    """The layouts and rules that give the module's output on one input, likeliest first."""
    probe.draw(deviations)
    x = deviations[""] * probe.normal(2, *probe.sample_shape)
    expected = probe.run(x)
    votes = [layout.votes(probe.module, x).contiguous() for layout in layouts]
    options: Any = product(_PASSES, _SQUASHES, (False, True), _SOFTMAXES)
    for passes, squash_over, batch_mean, (softmax_over, leaky) in options:
        rule = Rule(passes, softmax_over, leaky, squash_over, batch_mean)
        for layout, given in zip(layouts, votes, strict=True):
            if agree(layout.output.write(rule.route(given, None, None, None)), expected):
                yield replace(layout, rule=rule)


def _verify(
    probe: Probe, routed: Convention, others: Sequence[str], deviations: dict[str, float]
) -> tuple[Convention, float]:
    convention = _complete(
        probe, routed, others, Observation(probe, FIRST_TRIAL, routed, deviations)
    )
    largest = 0.0
    for trial in further_trials(probe, convention):
        fault, difference = Observation(probe, trial, convention, deviations).compare(convention)
        if fault:
            raise Undecided(fault)
        largest = max(largest, difference)
    return _with_any_inputs(probe, convention, deviations), largest


def _complete(
    probe: Probe, routed: Convention, others: Sequence[str], observation: Observation
) -> Convention:
    """Adds what outputs without a prior and a bias can't show: those two, and what is detached."""
    faults = []
    detaches: Any = ("nothing", "agreements", "votes") if others else ("nothing", "agreements")
    for filled, detach in product(with_prior_and_bias(probe, routed, others), detaches):
        convention = replace(filled, rule=replace(filled.rule, detach=detach))
        fault, _ = observation.compare(convention)
        if fault is None:
            return convention
        faults.append(fault)
    if others and not any("gradients" in fault for fault in faults):
        names = " and ".join(f"`{name}`" for name in others)
        raise Undecided(f"it uses {names} other than as a prior or a bias")
    raise Undecided(max(faults, key=lambda fault: "gradients" in fault))


def _with_any_inputs(
    probe: Probe, convention: Convention, deviations: dict[str, float]
) -> Convention:
    """Frees the number of inputs, if the module shares its weights and takes another number too."""
    sizes = convention.input.sizes
    if convention.shared and sizes is not None and sizes[1:] == convention.sample_shape:
        order = convention.input.order
        shape = tuple(-1 if letter == "I" else convention.sizes["K"] for letter in order[1:])
        freed = replace(convention, sample_shape=shape, input=Axes(order, None))
        with suppress(Undecided):
            if Observation(probe, FIRST_TRIAL, freed, deviations).compare(freed)[0] is None:
                return freed
    return convention

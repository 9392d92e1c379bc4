"""Walks a model, has each module recognised, and makes the swaps."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from fastcaps.convert.fused import FusedLayer, fuse
from fastcaps.convert.recognise import recognise
from fastcaps.convert.report import Converted, Report, Skipped
from fastcaps.convert.sandbox import Undecided, own_class, undisturbed
from fastcaps.convert.trace import Call, is_foreign, trace

_WRAP = (
    "a root module can't be swapped in place. Wrap it: "
    "model = torch.nn.Sequential(layer), then convert and call that"
)


def convert(model: nn.Module, *example_inputs: Any) -> Report:
    """Swaps the hand-written dynamic routing layers of `model` for fused ones, in place.

    A layer is recognised by what it computes: a float64 copy with random parameters must agree
    with a known convention in its outputs and all gradients. Any other layer is left alone. The
    model keeps its Parameter objects, `state_dict` keys, hooks and output shapes.

    Args:
        model: the model that contains the layers.
        example_inputs: arguments for one call of `model`. A small batch is enough.

    Returns:
        A report to print: each layer's convention, or the reason why it was left alone.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not example_inputs:
        raise TypeError("example_inputs must be the arguments for one call of model, got none")
    # torch.compile(model) is a wrapper around the same modules.
    model = getattr(model, "_orig_mod", model)
    with undisturbed():
        try:
            calls = trace(model, example_inputs)
        except Exception as error:
            raise ValueError(
                "example_inputs must be arguments that model runs on, but a copy of it raised "
                f"{type(error).__name__}: {error}"
            ) from error
        report, replacements = _examine(model, calls)
    # Nothing has been touched so far, so any failure above leaves the model as it was.
    _swap(model, replacements)
    return report


def _examine(model: nn.Module, calls: Mapping[str, Call]) -> tuple[Report, dict[int, FusedLayer]]:
    report = Report([], [])
    replacements = {}
    absorbed: set[int] = set()
    for name, module in model.named_modules():
        if id(module) in absorbed or not is_foreign(module):
            continue
        class_name = own_class(module).__name__
        call = calls.get(name)
        try:
            if call is None:
                has_weight = any(p.dim() > 2 for p in module.parameters(recurse=False))
                raise Undecided("the example inputs never reach it", resembles_routing=has_weight)
            if _only_wraps(name, module, calls):
                continue
            if "forward" in vars(module):
                raise Undecided("its forward has been replaced on the instance")
            convention, difference = recognise(module, call)
            if module is model:
                raise Undecided(_WRAP, resembles_routing=True)
            replacements[id(module)] = fuse(module, convention, call.keywords)
        except Undecided as doubt:
            if doubt.resembles_routing or (call is not None and call.softmaxes > 1):
                report.skipped.append(Skipped(name, class_name, str(doubt)))
        except RuntimeError as error:
            # PyTorch's way of refusing an exotic tensor, or of running out of memory.
            report.skipped.append(Skipped(name, class_name, f"examining it failed ({error})"))
        else:
            report.converted.append(Converted(name, class_name, convention, difference))
            absorbed.update(id(child) for child in module.modules())
    return report, replacements


def _only_wraps(name: str, module: nn.Module, calls: Mapping[str, Call]) -> bool:
    """Whether a child holds the weights and does the routing, and so is the one to convert."""
    count = len([*module.parameters()])
    for path, child in module.named_modules(prefix=name):
        if child is not module and path in calls and len([*child.parameters()]) == count:
            inside = [inner for inner, _ in child.named_modules(prefix=path) if inner in calls]
            if any(calls[inner].softmaxes for inner in inside):
                return not calls[name].softmaxes
    return False


def _swap(model: nn.Module, replacements: Mapping[int, nn.Module]) -> None:
    """Covers every parent of a shared layer, and the plain lists that some keep beside them."""
    for module in list(model.modules()):
        for name, value in vars(module).items():
            if isinstance(value, dict | list):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    if id(item) in replacements:
                        value[key] = replacements[id(item)]
            elif type(value) is tuple and any(id(item) in replacements for item in value):
                vars(module)[name] = tuple(replacements.get(id(item), item) for item in value)

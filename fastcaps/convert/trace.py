"""Runs a copy of the model once, to see what each module is called with."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fastcaps.convert.sandbox import WithoutCuda, has_hooks, isolated, own_class

_SOFTMAXES = ("softmax", "log_softmax", "exp")


@dataclass
class Call:
    """A module's first call. A shape is None unless one floating-point tensor came or went."""

    input_shape: tuple[int, ...] | None
    keywords: tuple[str, ...]
    output_shape: tuple[int, ...] | None = None
    softmaxes: int = 0


def is_foreign(module: nn.Module) -> bool:
    """Whether the module's forward is neither PyTorch's nor that of a layer of ours."""
    # The class of a scripted module has no forward.
    forward = getattr(own_class(module), "forward", nn.Module.forward)
    return str(forward.__module__).partition(".")[0] not in ("torch", "fastcaps")


def trace(model: nn.Module, inputs: Sequence[Any]) -> dict[str, Call]:
    """The calls of the foreign modules, by name."""
    try:
        return _trace_copy(isolated(model), inputs)
    except Exception:
        # Hooks that only watch shouldn't see this run, but some models need theirs.
        if not any(has_hooks(module) for module in model.modules()):
            raise
        return _trace_copy(isolated(model, hooks=True), inputs)


def _trace_copy(model: nn.Module, inputs: Sequence[Any]) -> dict[str, Call]:
    recorder = _Recorder()
    for name, module in model.named_modules():
        if is_foreign(module):
            module.forward = partial(recorder.record, name, module.forward)  # type: ignore[method-assign]
    tensors = chain(model.parameters(), model.buffers(), tree_leaves(inputs))
    on_cpu = all(tensor.is_cpu for tensor in tensors if isinstance(tensor, Tensor))
    with torch.no_grad():
        inputs = tree_map_only(Tensor, Tensor.clone, inputs)
        with WithoutCuda() if on_cpu else nullcontext(), recorder:
            model(*inputs)
    return recorder.calls


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[str, Call] = {}
        self.running: list[Call] = []

    def record(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        call = Call(_shape(values[0]) if len(values) == 1 else None, tuple(kwargs))
        self.calls.setdefault(name, call)
        self.running.append(call)
        try:
            output = forward(*args, **kwargs)
        finally:
            self.running.pop()
        call.output_shape = _shape(output)
        return output

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self.running and getattr(func, "__name__", "") in _SOFTMAXES:
            self.running[-1].softmaxes += 1
        return func(*args, **(kwargs or {}))


def _shape(value: object) -> tuple[int, ...] | None:
    if isinstance(value, Tensor) and value.is_floating_point() and not value.is_nested:
        return tuple(value.shape)
    return None

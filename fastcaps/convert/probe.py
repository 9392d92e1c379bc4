"""A float64 copy of one module, to be run on values of our choosing."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fastcaps.convert.sandbox import Undecided, WithoutCuda, is_record, isolated, random_state
from fastcaps.convert.trace import Call


def held_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The floating-point parameters, buffers and plain attributes, each once."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, value in _attributes(module):
        if isinstance(value, Tensor) and value.is_floating_point():
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def _attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
    for path, part in module.named_modules():
        for name, value in vars(part).items():
            if name not in ("_parameters", "_buffers"):
                yield f"{path}.{name}".lstrip("."), value


class Probe:
    def __init__(self, module: nn.Module, call: Call) -> None:
        assert call.input_shape is not None
        self.example_batch, self.sample_shape = call.input_shape[0], call.input_shape[1:]
        self.keywords = call.keywords
        self.generator = torch.Generator().manual_seed(0)
        held = held_tensors(module)
        self.tensors = {name: _stand_in(tensor) for name, tensor in held.items()}
        self.module = isolated(module, replace={id(held[n]): t for n, t in self.tensors.items()})
        self.draw({})

    def normal(self, *shape: int) -> Tensor:
        # Drawing in float32 is several times faster, and as good.
        return torch.randn(shape, generator=self.generator, dtype=torch.float32).double()

    def draw(self, deviations: Mapping[str, float]) -> None:
        """Gives every held tensor fresh values; the deviation is 1 unless named."""
        for name, tensor in self.tensors.items():
            tensor.detach().copy_(self.normal(*tensor.shape)).mul_(deviations.get(name, 1.0))

    def run(self, x: Tensor) -> Tensor:
        """The module's result, provided that computing it is all that the module does."""
        state, randomness = self._state(), random_state()
        given = x.clone()
        output = self._forward(given)
        if not isinstance(output, Tensor):
            raise Undecided(f"it returns a {type(output).__name__}, not one tensor")
        if random_state() != randomness:
            raise Undecided("it draws random numbers, as dropout or noisy logits do")
        if not torch.equal(given, x):
            raise Undecided("it changes its input in place")
        for name, (_, marks) in self._state().items():
            if name not in state or state[name][1] != marks:
                raise Undecided(f"it writes to `{name}`, which a fused layer would not")
        return output

    def gradients(self, output: Tensor, x: Tensor, seed: Tensor) -> dict[str, Tensor]:
        """By the held tensors' names, and "" for the input. Those with no gradient are missing."""
        sources = {"": x, **self.tensors}
        try:
            found = torch.autograd.grad(output, [*sources.values()], seed, allow_unused=True)
        except Exception as error:
            raise Undecided(f"its backward pass fails ({error})") from error
        return {name: grad for name, grad in zip(sources, found, strict=True) if grad is not None}

    def used_tensors(self) -> list[str]:
        """The names of the held tensors that the output depends on, largest first."""
        x = self.normal(2, *self.sample_shape)
        with torch.enable_grad():
            if self.run(x).requires_grad:
                raise Undecided("it uses a parameter that it doesn't hold")
            for tensor in (x, *self.tensors.values()):
                tensor.requires_grad_()
            output = self.run(x)
            used = self.gradients(output, x, torch.ones_like(output))
        with _Reads() as reads:
            self._forward(x)
        for name, value in _attributes(self.module):
            if id(value) in reads.ids and not any(value is self.tensors.get(n) for n in used):
                # A mask or a counter may do nothing today, and something after a checkpoint loads.
                raise Undecided(f"it reads `{name}` in a way that has no gradient")
        return sorted(filter(None, used), key=lambda name: -self.tensors[name].numel())

    def _forward(self, x: Tensor) -> object:
        try:
            with WithoutCuda():
                if self.keywords:
                    return self.module.forward(**{self.keywords[0]: x})
                return self.module.forward(x)
        except Exception as error:
            raise Undecided(
                f"a float64 copy of it fails on a batch of {len(x)} "
                f"({type(error).__name__}: {error})"
            ) from error

    def _state(self) -> dict[str, tuple[Any, list[object]]]:
        """Each attribute's contents, kept alive so that no id is reused, and marks to compare."""
        state = {}
        for name, value in _attributes(self.module):
            leaves = tree_leaves(vars(value) if is_record(value) else value)
            state[name] = leaves, [_mark(leaf) for leaf in leaves]
        return state


class _Reads(TorchFunctionMode):
    """Collects the ids of the tensors whose values are read."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") not in ("__get__", "size", "dim", "new_zeros"):
            self.ids.update(id(x) for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        return func(*args, **(kwargs or {}))


def _mark(value: object) -> object:
    if isinstance(value, Tensor):
        # Writing through .data leaves the version as it was.
        return id(value), value._version, value.data_ptr(), repr(value.detach().sum().item())
    return repr(value) if isinstance(value, int | float | str) else id(value)


def _stand_in(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape)
    return nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty

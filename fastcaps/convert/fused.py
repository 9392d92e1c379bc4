"""The module that takes the place of a recognised layer."""

import inspect
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn

from fastcaps.convert.convention import Convention, lookup
from fastcaps.convert.sandbox import Undecided, has_hooks, is_record, own_class

# Pickled models name `restore` and the classes of a Recipe, so those must stay importable.
FORMAT_VERSION = 1
_SETTING_TYPES = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class Recipe:
    """A convention, and the circumstances in which it was seen to hold."""

    convention: Convention
    keywords: tuple[str, ...]
    settings: tuple[tuple[str, Any], ...]
    children: tuple[tuple[str, type], ...]

    def what_changed(self, layer: nn.Module) -> str | None:
        for path, cls in self.children:
            child = lookup(layer, path)
            if has_hooks(child) or type(child) is not cls:
                return path
        for path, value in self.settings:
            if lookup(layer, path) != value:
                return path
        return None


class FusedLayer(nn.Module):
    """Goes in front of a layer's own class, whose other methods and attributes stay in use."""

    unconverted_class: ClassVar[type[nn.Module]]
    _fastcaps_recipe: Recipe

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        recipe = self._fastcaps_recipe
        values = [*args, *kwargs.values()]
        changed = recipe.what_changed(self)
        if changed is not None:
            if not torch.compiler.is_compiling():
                warnings.warn(
                    f"`{changed}` of {type(self).__name__} has changed since fastcaps.convert, "
                    "so the layer runs its own, slower code. Call convert again.",
                    stacklevel=2,
                )
        elif (
            len(values) == 1
            and tuple(kwargs) == recipe.keywords
            and recipe.convention.accepts(values[0])
        ):
            return recipe.convention(self, values[0])
        return self.unconverted_class.forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # The class is made on demand, so pickle can't find it by name.
        return restore, (FORMAT_VERSION, self.unconverted_class), self.__getstate__()


@cache
def _fused_class(cls: type[nn.Module]) -> Any:
    members = {"unconverted_class": cls, "__module__": __name__}
    return types.new_class(
        f"Fused{cls.__name__}", (FusedLayer, cls), exec_body=lambda body: body.update(members)
    )


def restore(version: int, cls: type[nn.Module]) -> FusedLayer:
    """An empty fused layer of class `cls`, for pickle to fill."""
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this converted layer was saved in format {version}, and this fastcaps reads up to "
            f"{FORMAT_VERSION}: upgrade fastcaps"
        )
    return object.__new__(_fused_class(cls))  # type: ignore[arg-type]


def fuse(layer: nn.Module, convention: Convention, keywords: tuple[str, ...]) -> FusedLayer:
    """A fused layer that shares everything with `layer`: tensors, children, hooks, attributes."""
    children = [(path, child) for path, child in layer.named_modules() if path]
    for path, child in children:
        if has_hooks(child):
            raise Undecided(
                f"`{path}` has hooks, which a fused layer would never call", resembles_routing=True
            )
    settings = tuple(_settings(layer, convention.rule.passes))
    fused = restore(FORMAT_VERSION, own_class(layer))
    vars(fused).update(
        # This leaves out the code that layer.compile() has bound to the old object.
        nn.Module.__getstate__(layer),
        _fastcaps_recipe=Recipe(
            convention, keywords, settings, tuple((path, type(child)) for path, child in children)
        ),
        # State-dict hooks refer to their module weakly, and fail once it is gone.
        _fastcaps_replaced=layer,
    )
    return fused


def _settings(layer: nn.Module, passes: int) -> Iterator[tuple[str, Any]]:
    """The plain values that the layer's code may depend on, by their dotted paths."""
    inherited = {*dir(nn.Module()), "_fastcaps_recipe"}
    for prefix, part in layer.named_modules():
        for name in sorted(set(dir(part)) - inherited):
            path, value = f"{prefix}.{name}".lstrip("."), inspect.getattr_static(part, name, ...)
            if isinstance(value, _SETTING_TYPES) and not name.startswith("__"):
                yield path, value
            elif name in vars(part) and is_record(value):
                # A shared configuration also holds values that change all through training.
                for key, item in vars(value).items():
                    if type(item) is bool or (type(item) is int and passes - 1 <= item <= passes):
                        yield f"{path}.{key}", item

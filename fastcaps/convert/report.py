"""Tells users what their layers do, and what became of them."""

from dataclasses import dataclass

from fastcaps.convert.convention import Convention, Held
from fastcaps.convert.rule import Rule

# Above the rounding of float64, so the layer computes something slightly different.
_EPSILON = 1e-10


@dataclass(frozen=True)
class Converted:
    """A layer that now runs fused. `difference` is the largest seen in its float64 outputs."""

    name: str
    class_name: str
    convention: Convention
    difference: float

    @property
    def layout(self) -> str:
        """The axes of the layer's tensors, as in `weight J I D K, B I K -> B J D`."""
        c = self.convention
        held = [f"{h.name} {h.axes.label(h.shape)}" for h in (c.weight, c.prior, c.bias) if h]
        ends = f"{c.input.label((-1, *c.sample_shape))} -> {c.output.axes.label(c.output.shape)}"
        return ", ".join([*held, ends])

    @property
    def departures(self) -> list[str]:
        """How the layer differs from Sabour, Frosst and Hinton's."""
        c, rule = self.convention, self.convention.rule
        passes = "1 pass, so no routing" if rule.passes == 1 else f"{rule.passes} passes"
        phrases = {
            passes: rule.passes != Rule().passes,
            "softmax over inputs": rule.softmax_over == "inputs",
            "leaky softmax": rule.leaky,
            "mixes the samples of a batch": rule.batch_mean,
            "squashes across capsules": rule.squash_over == "capsules",
            "squashes each element alone": rule.squash_over == "elements",
            "detaches the agreements": rule.detach == "agreements",
            "detaches the votes before the last pass": rule.detach == "votes",
            "has a prior": c.prior is not None,
            "has a bias": c.bias is not None,
            "shares its weights between inputs": c.shared,
            "drops the batch axis at batch 1": len(c.output.single_shape) < len(c.output.shape),
            f"an epsilon (left out: outputs move by {self.difference:.0e})": (
                self.difference > _EPSILON
            ),
        }
        return [phrase for phrase, applies in phrases.items() if applies]

    @property
    def equivalent(self) -> str | None:
        """The call that computes the same with fastcaps alone, where there is one."""
        c, rule = self.convention, self.convention.rule
        if rule.batch_mean or rule.squash_over != "vectors" or rule.detach == "votes":
            return None
        if any(held and len(held.axes.order) < 2 for held in (c.prior, c.bias)):
            return None
        options = {
            "shared=True": c.shared,
            f"iterations={rule.passes}": rule.passes != Rule().passes,
            f"bias={'True' if c.weight else 'bias'}": c.bias is not None,
            f"prior={'True' if c.weight else 'prior'}": c.prior is not None,
            'softmax_over="inputs"': rule.softmax_over == "inputs",
            "leaky=True": rule.leaky,
            "detach_agreement=True": rule.detach == "agreements",
        }
        chosen = [option for option, applies in options.items() if applies]
        if c.weight is None:
            return f"dynamic_routing({', '.join(['votes', *chosen])})"
        return f"CapsuleLinear({', '.join([*(str(c.sizes[n]) for n in 'IJKD'), *chosen])})"

    @property
    def parameters(self) -> dict[str, str]:
        """For each parameter of `equivalent`, the expression that makes it from this layer's."""
        c = self.convention
        roles = [("weight", c.weight, "IJDK"), ("bias", c.bias, "JD"), ("prior", c.prior, "IJ")]
        return {role: _expression(held, wanted) for role, held, wanted in roles if held}

    def __str__(self) -> str:
        sizes = self.convention.sizes
        rows = {
            "sizes": ", ".join(f"{letter}={sizes[letter]}" for letter in "IJKD" if letter in sizes),
            "layout": self.layout,
            "departures": "; ".join(self.departures) or "none: this is the paper's routing",
            "instead": self.equivalent or "no layer of fastcaps does this; only convert does",
        }
        if self.equivalent and self.parameters:
            rows["with"] = ", ".join(f"{k} = {v}" for k, v in self.parameters.items())
        lines = [f"  {title:<11} {text}" for title, text in rows.items()]
        return "\n".join([f"{self.name} ({self.class_name}): converted", *lines])


@dataclass(frozen=True)
class Skipped:
    """A module that may do routing and was left alone. The model itself has the name ""."""

    name: str
    class_name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.name or 'the model'} ({self.class_name}): left alone, because {self.reason}"


@dataclass(frozen=True, repr=False)
class Report:
    """What `convert` did. Print it."""

    converted: list[Converted]
    skipped: list[Skipped]

    def __repr__(self) -> str:
        entries = [str(entry) for entry in (*self.converted, *self.skipped)]
        return "\n".join(entries) or "No hand-written dynamic routing found; nothing changed."


def _expression(held: Held, wanted: str) -> str:
    axes = held.axes
    text = held.name if axes.sizes == held.shape else f"{held.name}.reshape{axes.sizes}"
    order = tuple(axes.order.index(letter) for letter in wanted if letter in axes.order)
    return text if list(order) == sorted(order) else f"{text}.permute{order}"

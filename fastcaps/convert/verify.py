"""The last stage of recognition: does a convention behave as the module does, in every way?"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastcaps.convert.convention import Convention
from fastcaps.convert.probe import Probe

# Leaves room for an epsilon in squash, and for logits that are kept in float32.
_RELATIVE = 1e-5
_ABSOLUTE = 2e-7
# The example's own batch size is tried as well, up to this many multiply-adds for the votes.
_BATCH_WORK = 2**23


@dataclass(frozen=True)
class Trial:
    """One comparison. The scales multiply values at which routing matters without saturating."""

    what: str
    batch: int = 2
    training: bool = True
    input_scale: float = 1.0
    weight_scale: float = 1.0
    gradient_scale: float = 0.0
    padded: bool = False


FIRST_TRIAL = Trial("on ordinary values", gradient_scale=1.0)


def further_trials(probe: Probe, convention: Convention) -> list[Trial]:
    affordable = min(probe.example_batch, _BATCH_WORK // math.prod(convention.sizes.values()))
    trials = [
        Trial("in eval mode", batch=3, training=False, gradient_scale=1.0),
        Trial("on a batch of 1", batch=1, input_scale=2.0, gradient_scale=1.0),
        Trial("when they are large", input_scale=0.5, gradient_scale=1e4),
    ]
    for training in (True, False):
        mode = "" if training else " in eval mode"
        batch = max(affordable, 4) if training else 1
        trials += [
            Trial(f"on a batch of {batch}{mode}", batch, training),
            Trial(f"where input capsules are zero{mode}", 2, training, padded=True),
            Trial(f"on small values{mode}", 2, training, input_scale=0.03),
            Trial(f"on large values{mode}, as if clamped", 2, training, 4.0, 4.0),
            Trial(f"on large inputs{mode}, as if clamped", 2, training, 1e4, 1.0),
            Trial(f"on large weights{mode}, as if clamped", 2, training, 1.0, 1e4),
        ]
    return trials


def agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    allowed = _RELATIVE * expected.norm() + _ABSOLUTE * math.sqrt(expected.numel())
    return bool((found - expected).norm() <= allowed)


class Observation:
    """What the module did in one trial. It holds until the probe's tensors are drawn again."""

    def __init__(
        self, probe: Probe, trial: Trial, layout: Convention, deviations: dict[str, float]
    ) -> None:
        self.probe, self.trial = probe, trial
        probe.module.train(trial.training)
        probe.draw({name: value * trial.weight_scale for name, value in deviations.items()})
        shape = [layout.sizes["I"] + 1 if size == -1 else size for size in layout.sample_shape]
        self.x = probe.normal(trial.batch, *shape) * trial.input_scale * deviations[""]
        if trial.padded:
            layout.operands(probe.module, self.x)[0][0, 1::2] = 0
        with torch.set_grad_enabled(trial.gradient_scale > 0):
            self.output = probe.run(self.x.requires_grad_())
        if trial.gradient_scale:
            self.seed = trial.gradient_scale * probe.normal(*self.output.shape)
            self.gradients = probe.gradients(self.output, self.x, self.seed)

    def compare(self, convention: Convention) -> tuple[str | None, float]:
        """What differs under `convention`, if anything, and the largest difference in outputs."""
        with torch.set_grad_enabled(self.trial.gradient_scale > 0):
            output = convention(self.probe.module, self.x)
        expected = self.output
        if output.shape != expected.shape or output.dtype != expected.dtype:
            return f"its output has another shape or dtype {self.trial.what}", math.inf
        if max(self.trial.input_scale, self.trial.weight_scale) > 2:
            # Where couplings underflow, a squash with no epsilon gives NaN and ours gives 0.
            expected = expected.where(expected.isfinite(), output)
        if not agree(output, expected):
            return f"its output differs {self.trial.what}", math.inf
        if self.trial.gradient_scale:
            gradients = self.probe.gradients(output, self.x, self.seed)
            for name in sorted({*gradients, *self.gradients}):
                pair = gradients.get(name), self.gradients.get(name)
                scale = self.trial.gradient_scale
                if (
                    pair[0] is None
                    or pair[1] is None
                    or not agree(pair[0] / scale, pair[1] / scale)
                ):
                    owner = f"`{name}`" if name else "the input"
                    return f"the gradients of {owner} differ {self.trial.what}", math.inf
        return None, (output - expected).abs().max().item()

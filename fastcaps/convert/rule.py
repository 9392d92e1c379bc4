"""The variants of the routing algorithm that published layers run, faults included."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fastcaps.ops import capsule_linear, dynamic_routing, squash


@dataclass(frozen=True)
class Rule:
    """A routing algorithm, apart from any layout. The defaults are the paper's."""

    passes: int = 3
    softmax_over: Literal["outputs", "inputs"] = "outputs"
    leaky: bool = False
    squash_over: Literal["vectors", "capsules", "elements"] = "vectors"
    batch_mean: bool = False
    # Detached "votes" still let a prior and a bias learn through the earlier passes.
    detach: Literal["nothing", "agreements", "votes"] = "nothing"

    def route(
        self, u: Tensor, weight: Tensor | None, prior: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        """Routes `u` [B, I, K], or without a weight the votes [B, I, J, D], to [B, J, D]."""
        route = self._route_together if self.batch_mean else self._route_each
        if self.detach != "votes":
            return route(u, weight, prior, bias, self.detach == "agreements")
        # One value twice: the first has the votes' gradient, the second the prior's and the bias's.
        v = route(u, weight, _detached(prior), _detached(bias), True)
        if not torch.is_grad_enabled():
            return v
        again = route(u.detach(), _detached(weight), prior, bias, False)
        return v + (again - again.detach())

    def _squash(self, s: Tensor) -> Tensor:
        if self.squash_over == "elements":
            return squash(s.unsqueeze(-1)).squeeze(-1)
        return squash(s, dim=-2 if self.squash_over == "capsules" else -1)

    def _route_each(
        self,
        u: Tensor,
        weight: Tensor | None,
        prior: Tensor | None,
        bias: Tensor | None,
        detach_agreement: bool,
    ) -> Tensor:
        options: dict[str, Any] = {
            "iterations": self.passes,
            "prior": prior,
            "bias": bias,
            "softmax_over": self.softmax_over,
            "leaky": self.leaky,
            "detach_agreement": detach_agreement,
            "activation": squash if self.squash_over == "vectors" else self._squash,
        }
        if weight is None:
            return dynamic_routing(u, **options)
        return capsule_linear(u, weight, **options)

    def _route_together(
        self,
        u: Tensor,
        weight: Tensor | None,
        prior: Tensor | None,
        bias: Tensor | None,
        detach_agreement: bool,
    ) -> Tensor:
        """All samples share their couplings, so a pass is two matrix products and no votes."""
        votes = _GivenVotes(u) if weight is None else _ImpliedVotes(u, weight)
        wide = torch.promote_types(u.dtype, torch.float32)
        logits = u.new_zeros(votes.pairs, dtype=wide)
        if prior is not None:
            logits = logits + prior.T
        for remaining in reversed(range(self.passes)):
            s = votes.weighted_sum(self._couplings(logits)).to(wide)
            v = self._squash(s if bias is None else s + bias)
            if remaining:
                agreement = votes.agreement(v / u.shape[0])
                logits = logits + (agreement.detach() if detach_agreement else agreement)
        return v

    def _couplings(self, logits: Tensor) -> Tensor:
        """The softmax of logits [J, I]."""
        if self.leaky:
            return torch.nn.functional.pad(logits, (0, 0, 0, 1)).softmax(0)[:-1]
        return logits.softmax(0 if self.softmax_over == "outputs" else 1)


class _GivenVotes:
    def __init__(self, votes: Tensor) -> None:
        self.votes = votes
        self.pairs = votes.shape[2], votes.shape[1]

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        return torch.einsum("ji,bijd->bjd", couplings.to(self.votes.dtype), self.votes)

    def agreement(self, v: Tensor) -> Tensor:
        return torch.einsum("bjd,bijd->ji", v.to(self.votes.dtype), self.votes)


class _ImpliedVotes:
    def __init__(self, u: Tensor, weight: Tensor) -> None:
        if weight.dim() == 3:
            weight = weight.expand(u.shape[1], -1, -1, -1)
        # With I innermost, scaling by the couplings and summing to them run along memory.
        self.weight = weight.permute(1, 2, 3, 0).contiguous()
        self.u = u.transpose(1, 2).flatten(1)
        self.pairs = weight.shape[1], weight.shape[0]

    def weighted_sum(self, couplings: Tensor) -> Tensor:
        scaled = self.weight * couplings.to(self.weight.dtype)[:, None, None]
        return (self.u @ scaled.flatten(2).flatten(0, 1).T).unflatten(1, scaled.shape[:2])

    def agreement(self, v: Tensor) -> Tensor:
        outer = v.to(self.u.dtype).flatten(1).T @ self.u
        return (outer.view_as(self.weight) * self.weight).sum((1, 2))


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()

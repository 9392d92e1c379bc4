"""The public functions: each checks its arguments once, picks a backend, and calls it."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from fastcaps import _checks, _library, _native, backends, reference
from fastcaps._library import Operands, Rule
from fastcaps.reference import Activation

_MAX_BATCH_AXES = 4  # that the kernels address without a copy


def squash(x: Tensor, dim: int = -1) -> Tensor:
    """Shrink each vector along `dim` from length n to n² / (1 + n²), keeping its direction.

    It is exact at 0 and does not overflow. The result has x's shape and dtype.
    """
    _checks.tensor("x", x)
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim must be an int, got {dim!r}")
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"dim must be an axis of x, which has shape {list(x.shape)}, got {dim}")
    if x.shape[dim] == 0:
        raise ValueError(f"x must have a size of at least 1 along dim {dim}, got {list(x.shape)}")
    return _library.squash(x, dim) if backends.use_kernels(x) else reference.squash(x, dim)


def capsule_linear(
    u: Tensor,
    weight: Tensor,
    *,
    iterations: int = 3,
    bias: Tensor | None = None,
    prior: Tensor | None = None,
    mask: Tensor | None = None,
    softmax_over: str = "outputs",
    leaky: bool = False,
    detach_agreement: bool = False,
    activation: Activation = squash,
    return_couplings: bool = False,
) -> Any:
    """Vote with `weight`, and route the votes by agreement.

    Shape:
        - u: `[..., I, K]`
        - weight: `[I, J, D, K]`, or `[J, D, K]` for weights that all inputs share
        - result: `[..., J, D]`

    Keyword Args:
        iterations: the number of passes that compute s. Default: 3
        bias: `[J, D]`, added to s in every pass.
        prior: the starting logits; broadcasts to `[..., I, J]`. `-inf` switches a pair off.
        mask: bool `[..., I]`. An input marked False is absent, whatever it holds.
        softmax_over: "outputs" (the paper, and the default) or "inputs".
        leaky: let an extra output with logit 0 take part in the softmax, and drop it.
        detach_agreement: make the agreements constants to autograd.
        activation: any differentiable callable on `[..., J, D]`. Default: `squash`
        return_couplings: also return the couplings, `[..., iterations, I, J]`. Runs the reference.
    """
    _checks.tensor("weight", weight)
    rule = make_rule(iterations, softmax_over, leaky, detach_agreement, squash=True)
    return route(
        "u", Operands(u, weight, None, bias, prior, mask), rule, activation, return_couplings
    )


def dynamic_routing(
    votes: Tensor,
    *,
    iterations: int = 3,
    bias: Tensor | None = None,
    prior: Tensor | None = None,
    mask: Tensor | None = None,
    softmax_over: str = "outputs",
    leaky: bool = False,
    detach_agreement: bool = False,
    activation: Activation = squash,
    return_couplings: bool = False,
) -> Any:
    """Route votes `[..., I, J, D]`, in any strides, to capsules `[..., J, D]`.

    It takes the options of `capsule_linear`.
    """
    rule = make_rule(iterations, softmax_over, leaky, detach_agreement, squash=True)
    return route(
        "votes", Operands(votes, None, None, bias, prior, mask), rule, activation, return_couplings
    )


def routing_pass(
    u: Tensor,
    weight: Tensor | None,
    query: Tensor | None = None,
    *,
    prior: Tensor | None = None,
    mask: Tensor | None = None,
    softmax_over: str = "outputs",
    leaky: bool = False,
    detach_agreement: bool = False,
) -> Tensor:
    """One differentiable pass: s_j = Σ_i c_ij û_ij, where c = softmax(prior + û_ij · query_j).

    With `weight=None`, u holds the votes. `query` broadcasts to `[..., J, D]`, which is the shape
    of the result. The result is at least float32. The options are those of `capsule_linear`.
    """
    rule = make_rule(1, softmax_over, leaky, detach_agreement, squash=False)
    return route("u", Operands(u, weight, query, None, prior, mask), rule, squash, False)


def explain(u: Tensor, weight: Tensor | None = None, **options: Any) -> str:
    """Say which kernel `capsule_linear` picks for these arguments, and why.

    With `weight=None` it describes `dynamic_routing(u, ...)`. Nothing is computed.
    """
    defaults = capsule_linear.__kwdefaults__ or {}
    if unknown := options.keys() - defaults.keys():
        raise TypeError(f"options must be among {list(defaults)}, got {sorted(unknown)}")
    o = SimpleNamespace(**(defaults | options))
    rule = make_rule(o.iterations, o.softmax_over, o.leaky, o.detach_agreement, squash=True)
    operands, _ = _prepare("u", Operands(u, weight, None, o.bias, o.prior, o.mask))
    if reason := backends.why_reference(operands.u, o.return_couplings):
        return f"PyTorch reference, because {reason}."
    custom = o.activation is not squash
    batch, I, J, D = _library.sizes(u, weight)
    with torch.cuda.device(u.device if u.is_cuda else -1):
        plan = _native.module.describe(
            u.is_cuda,
            "given" if weight is None else "dense" if weight.dim() == 4 else "shared",
            str(operands.u.dtype).removeprefix("torch."),
            (max(batch.numel(), 1), I, J, D, u.shape[-1]),
            1 if custom else rule.passes,
            rule.over_inputs,
        )
    return f"Fused {plan}." + (" One call a pass, around the activation." if custom else "")


def make_rule(iterations: int, softmax_over: str, leaky: bool, detach: bool, squash: bool) -> Rule:
    _checks.routing_options(iterations, softmax_over, leaky, detach)
    return Rule(iterations, softmax_over == "inputs", leaky, detach, squash)


def _prepare(name: str, given: Operands) -> tuple[Operands, bool]:
    """The checked operands in their working dtypes, and whether autocast is on."""
    u, weight, query, bias, prior, mask = given
    _checks.tensor(name, u)
    autocast = _checks.autocasts(u)
    if autocast:
        dtype = torch.get_autocast_dtype(u.device.type)
        u = u if u.dtype == torch.float64 else u.to(dtype)
        if weight is not None:
            _checks.tensor("weight", weight)
            weight = weight if weight.dtype == torch.float64 else weight.to(dtype)
        given = Operands(u, weight, query, bias, prior, mask)
    _checks.operands(name, given, autocast)
    if query is None and bias is None and prior is None:
        return given, autocast
    wide = torch.float64 if u.dtype == torch.float64 else torch.float32
    query, bias, prior = (x if x is None else x.to(wide) for x in (query, bias, prior))
    return Operands(u, weight, query, bias, prior, mask), autocast


def route(
    name: str, given: Operands, rule: Rule, activation: Activation, return_couplings: bool
) -> Any:
    """What the functions and the layers share. `name` is the caller's word for u."""
    if activation is squash and return_couplings is False:
        if backends.is_plain_call(given.u):
            # The checks would outlast a small call's kernel, which refuses the same mistakes.
            try:
                return _fused(given, rule)
            except (RuntimeError, AttributeError, IndexError):
                _prepare(name, given)
                raise
    else:
        _checks.activation(activation)
        _checks.flag("return_couplings", return_couplings)
    operands, autocast = _prepare(name, given)
    if not autocast:
        return _dispatch(operands, rule, activation, return_couplings)
    with torch.autocast(operands.u.device.type, enabled=False):
        return _dispatch(operands, rule, activation, return_couplings)


def _dispatch(operands: Operands, rule: Rule, activation: Activation, couplings: bool) -> Any:
    u = operands.u
    if not backends.use_kernels(u, couplings):
        activate = squash if activation is squash else partial(_activate, activation)
        return _library.route_by_reference(
            operands, rule, activation=activate, return_couplings=couplings
        )
    if u.is_cuda and u.dtype == torch.float32 and backends.allows_tf32():
        rule = Rule(*rule[:-1], allow_tf32=True)
    v = _fused(operands, rule) if activation is squash else _fused_loop(operands, rule, activation)
    return v.to(u.dtype) if rule.squash and v.dtype != u.dtype else v


def _activate(activation: Activation, s: Tensor) -> Tensor:
    """A user's nonlinearity. A module gets s in the dtype of its parameters."""
    parameters = list(activation.parameters()) if isinstance(activation, nn.Module) else []
    v = activation(s.to(parameters[0].dtype) if parameters else s)
    _checks.tensor("activation's result", v)
    if v.shape != s.shape:
        raise ValueError(
            f"activation must keep the shape [..., J, D] = {list(s.shape)}, got {list(v.shape)}"
        )
    return v.to(s.dtype)


def _fused_loop(operands: Operands, rule: Rule, activation: Activation) -> Tensor:
    """The loop in Python, a fused pass at a time. The logits need only the sum of the earlier v."""
    u, weight, query, bias, prior, mask = operands
    one_pass = Rule(1, rule.over_inputs, rule.leaky, rule.detach, False, rule.allow_tf32)

    def output(query: Tensor | None) -> Tensor:
        s = _fused(Operands(u, weight, query, None, prior, mask), one_pass)
        return _activate(activation, s if bias is None else s + bias)

    with torch.set_grad_enabled(torch.is_grad_enabled() and not rule.detach):
        for _ in range(rule.passes - 1):
            query = output(None) if query is None else query + output(query)
    return output(query)


def _fused(operands: Operands, rule: Rule) -> Tensor:
    u, weight, query, bias, prior, mask = operands
    if query is None and u.dim() <= _MAX_BATCH_AXES + 2:
        return _library.route(operands, rule)
    batch, I, J, D = _library.sizes(u, weight)
    if query is not None and rule.detach:
        query = query.detach()
    if query is not None and query.shape != (*batch, J, D):
        query = query.expand(*batch, J, D)
    if len(batch) <= _MAX_BATCH_AXES:
        return _library.route(Operands(u, weight, query, bias, prior, mask), rule)
    last = len(batch) - 1
    flat = Operands(
        u.flatten(0, last),
        weight,
        query if query is None else query.flatten(0, last),
        bias,
        prior if prior is None else prior.expand(*batch, I, J).flatten(0, last),
        mask if mask is None else mask.expand(*batch, I).flatten(0, last),
    )
    return _library.route(flat, rule).unflatten(0, batch)

"""Runs a random program in eager mode, and holds another way of running it to that."""

import functools
import itertools
import math

import torch

from support.products import DEVICE

# What the reference finds past the last offset. A result is defined where all give the same.
LEFTOVERS = (math.nan, 0.0, 1e4, -1e4)


def _grouped(a, b, offs, leftover):
    spans = [slice(*span) for span in itertools.pairwise([0, *offs.tolist()])]
    if a.dim() == b.dim():
        return torch.stack([a[:, span] @ b[span] for span in spans])
    out = a.new_full((a.shape[-2], b.shape[-1]), leftover)
    for group, span in enumerate(spans):
        if b.dim() == 3:
            out[span] = a[span] @ b[group]
        else:
            out[:, span] = a[group] @ b[:, span]
    return out


class _GroupedProduct(torch.autograd.Function):
    """`torch._grouped_mm` for any offsets, with `leftover` in all that it leaves unwritten."""

    @staticmethod
    def forward(ctx, a, b, offs, leftover):
        ctx.save_for_backward(a, b, offs)
        ctx.leftover = leftover
        return _grouped(a, b, offs, leftover)

    @staticmethod
    def backward(ctx, grad):
        a, b, offs = ctx.saved_tensors
        pairs = (grad, b.mT), (a.mT, grad)
        return *(_grouped(*pair, offs, ctx.leftover) for pair in pairs), None, None


def _eagerly(leftover, a, b, offs, epilogue):
    return epilogue(a @ b if offs is None else _GroupedProduct.apply(a, b, offs, leftover))


def _run(program, function, widened=False):
    """The outputs, and a function from their gradients to those of the program's tensors."""
    tensors = {}
    for name, tensor in program.tensors.items():
        copy = (
            tensor.detach().float() if widened and tensor.is_floating_point() else tensor.detach()
        )
        tensors[name] = copy.clone().requires_grad_(tensor.requires_grad)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=program.autocast and not widened):
        outs = function(**tensors)
    leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}

    def gradients(seeds):
        pairs = [(o, s.to(o.dtype)) for o, s in zip(outs, seeds, strict=True) if s is not None]
        if not pairs:
            return {}
        used, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(used, list(leaves.values()), given, allow_unused=True)
        return dict(zip(leaves, found, strict=True))

    return outs, gradients


def _defined(versions):
    first = versions[0]
    return functools.reduce(torch.logical_and, [first == v for v in versions], first.isfinite())


def _compare(name, got, versions, wide, program):
    """Returns how many elements were compared. Eager's own rounding sets the tolerance."""
    eager = versions[0]
    assert got is not None, f"{name} is missing\n{program}"
    assert (got.shape, got.dtype) == (eager.shape, eager.dtype), f"{name}\n{program}"
    defined = _defined(versions) & wide.isfinite()
    got, eager, wide = (tensor.detach()[defined].double() for tensor in (got, eager, wide))
    if got.numel():
        is_float32 = program.tensors["a"].dtype == torch.float32 and not program.autocast
        step = 2**-13 if is_float32 and "bfloat16" not in program.source else 2**-6
        allowed = 3 * (eager - wide).abs().max() + step * wide.abs().max().clamp(min=0.25)
        worst = (got - wide).abs().max()
        assert worst <= allowed, f"{name} is off by {worst:.3g}, over {allowed:.3g}\n{program}"
    return got.numel()


def assert_like_eager(program, ours):
    """`ours` takes the program's tensors. Returns how many elements were compared."""
    function = program.function()
    leftovers = LEFTOVERS if "offs" in program.tensors else LEFTOVERS[:1]
    eager = [
        _run(program, functools.partial(function, functools.partial(_eagerly, leftover)))
        for leftover in leftovers
    ]
    wide_outs, wide_gradients = _run(
        program, functools.partial(function, functools.partial(_eagerly, 0.0)), True
    )
    outs, gradients = _run(program, ours)
    compared, seeds = 0, []
    for place, (got, wide) in enumerate(zip(outs, wide_outs, strict=True)):
        versions = [each[place] for each, _ in eager]
        compared += _compare(f"output {place}", got, versions, wide, program)
        weights = (torch.arange(got.numel(), device=DEVICE) * 3 % 7 / 4 - 0.5).view(got.shape)
        seeds.append(weights * _defined(versions) if versions[0].requires_grad else None)
    expected, wide, found = (
        [each(seeds) for _, each in eager],
        wide_gradients(seeds),
        gradients(seeds),
    )
    for name, gradient in expected[0].items():
        if gradient is not None:
            versions = [each[name] for each in expected]
            compared += _compare(f"{name}'s gradient", found[name], versions, wide[name], program)
    return compared

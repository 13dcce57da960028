"""Small expert layers, and a loop over their experts that shares no code with gemmtune."""

import torch
import torch.nn.functional as F

import gemmtune
from support.products import DEVICE

ROUTINGS = ["even", "skewed", "one expert", "empty", "padded"]
LEAVES = ("x", "w_gate_up", "w_down", "expert_weights", "gate_up_bias", "down_bias")


def routed(kind, tokens, experts, top_k):
    if kind == "even":
        return torch.arange(tokens * top_k).view(tokens, top_k) % experts
    if kind in ("one expert", "empty"):
        return torch.full((tokens, top_k), experts - 2 if kind == "one expert" else -1)
    odds = (2 * torch.randn(experts)).exp()
    ids = (torch.empty(tokens, experts).exponential_() / odds).topk(top_k, largest=False).indices
    if kind == "padded":
        wrong = torch.tensor([-1, experts, experts + 5, -(2**31), 2**31 - 1])
        ids = ids.where(torch.rand(ids.shape) < 0.6, wrong[torch.randint(5, ids.shape)])
    return ids


def arguments(
    routing="skewed",
    tokens=19,
    hidden=48,
    inner=40,
    experts=5,
    top_k=3,
    dtype=torch.bfloat16,
    biased=False,
    transposed=False,
    **options,
):
    """The keywords of a call. The routing "grouped" makes those of `grouped_moe`, with a tail."""

    def normal(*shape, std=1.0, flip=False):
        values = (torch.randn(shape) * std).to(DEVICE, dtype)
        return (values.mT.contiguous().mT if flip else values).requires_grad_()

    activation = options.get("activation")
    width = inner if activation == "relu2" else 2 * inner
    gain = 4 if activation == "clamped_swiglu" else 1  # so that some values reach the limit
    call = {
        "x": normal(tokens, hidden),
        "w_gate_up": normal(experts, width, hidden, std=gain / hidden**0.5, flip=transposed),
        "w_down": normal(experts, hidden, inner, std=inner**-0.5, flip=transposed),
    }
    if routing == "grouped":
        sizes = routed("skewed", tokens - tokens // 6, experts, 1)[:, 0].bincount(minlength=experts)
        call["offs"] = sizes.cumsum(0).to(DEVICE, torch.int32)
        call["expert_weights"] = normal(tokens)
    else:
        call["expert_ids"] = routed(routing, tokens, experts, top_k).to(DEVICE)
        call["expert_weights"] = normal(tokens, top_k)
    if biased:
        call |= {"gate_up_bias": normal(experts, width), "down_bias": normal(experts, hidden)}
    return call | options


def ours(**call):
    return (gemmtune.grouped_moe if "offs" in call else gemmtune.moe)(**call)


def activate(h, activation, interleaved):
    if callable(activation):
        return activation(h)
    if activation == "relu2":
        return h.relu() ** 2
    gate, up = h.unflatten(1, (-1, 2)).unbind(2) if interleaved else h.chunk(2, 1)
    if activation == "clamped_swiglu":
        return F.silu(1.702 * gate.clamp(max=7)) / 1.702 * (up.clamp(-7, 7) + 1)
    if activation == "swiglu":
        return F.silu(gate) * up
    return F.gelu(gate, approximate={"geglu": "none", "geglu_tanh": "tanh"}[activation]) * up


def looped(x, w_gate_up, w_down, expert_weights=None, expert_ids=None, offs=None, **options):
    """In the dtype of its arguments."""
    if offs is not None:
        rows = torch.arange(len(x), device=x.device)
        expert_ids = (rows[:, None] >= offs).sum(1, keepdim=True)
        expert_weights = x.new_ones(len(x)) if expert_weights is None else expert_weights
        expert_weights = expert_weights[:, None]
    absent = [None] * len(w_down)
    biases = options.get("gate_up_bias", absent), options.get("down_bias", absent)
    out = torch.zeros_like(x)
    for expert, (up, down, b_up, b_down) in enumerate(zip(w_gate_up, w_down, *biases, strict=True)):
        tokens, choices = (expert_ids == expert).nonzero().unbind(1)
        h = F.linear(x[tokens], up, b_up)
        a = activate(h, options.get("activation", "swiglu"), options.get("interleaved"))
        y = F.linear(a, down, b_down) * expert_weights[tokens, choices, None]
        out = out.index_add(0, tokens, y.to(out.dtype))
    return out


def results(function, call, dtype=None):
    """The output and every gradient, by name."""
    leaves = {
        name: call[name].detach().to(dtype or call[name].dtype).requires_grad_()
        for name in LEAVES
        if call.get(name) is not None and call[name].requires_grad
    }
    frozen = {n: call[n].to(dtype) for n in LEAVES if dtype and call.get(n) is not None}
    out = function(**call | frozen | leaves)
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(out, list(leaves.values()), seed) if leaves else ()
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}


def assert_as_close_as_torch(call, function=ours):
    """To an fp32 loop: over each tensor, and in its worst element."""
    found, exact = results(function, call), results(looped, call, torch.float32)
    stock = results(looped, call)
    for name, expected in exact.items():
        assert (found[name].shape, found[name].dtype) == (expected.shape, stock[name].dtype), name
        if expected.numel():
            error, allowed = ((each[name].float() - expected).abs() for each in (found, stock))
            slack = 1e-5 * expected.abs().max()
            assert error.mean() <= 1.3 * allowed.mean() + slack, name
            assert error.max() <= 2.5 * allowed.max() + slack, name
    return found


def assert_all_ran(listed, ran):
    """Of `down wgrad`'s two sites, which are both listed, only one need run."""
    assert ran
    assert set(ran) <= set(listed)
    assert [site.form for site in set(listed) - set(ran)] in ([], ["ragged_k"])

"""Random programs around one or two GEMMs, each a pure function of its seed.

A program is Python source, so a failure prints what to run. Operands are small multiples of a half,
whose products are exact in every dtype. A step with a jump in its value or its gradient is applied
only while the values are still exact, since a last bit would decide it after that.
"""

import random
import textwrap
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from support.products import DEVICE

FORMS = ("dense", "batched", "folded", "ragged_m", "ragged_m", "ragged_m", "ragged_n", "ragged_k")

# In these, {t} is a new tensor, {mask} a new mask, {dead} the tail's, and {c} a number.
EXACT = (
    "x = x + {t}",
    "x = x * {t}",
    "x = {t} - x",
    "x = -x",
    "x = x * 0.5",
    "x += {t}",
    "x.mul_({t})",
    "x = x.float()",
    "x = x.masked_fill({mask}, {c})",
    "x = torch.where({mask}, x, {t})",
    "x = x * {mask}",
    "x = x + x.detach()",
    "x = x.reshape(x.shape).clone()",
)
MASKING = (
    "x = x.masked_fill({dead}, 0)",
    "x = x.masked_fill({dead}, {c})",
    "x.masked_fill_({dead}, {c})",
    "x = torch.where({dead}, {t}, x)",
    "x = x.where({dead}.logical_not(), {c})",
    "x = torch.where((x > 0) & {dead}.logical_not(), x, {c})",
    "x = x.where(x.isfinite(), 0) * {dead}.logical_not()",
)
JUMPS = (
    "x = x.relu()",
    "x = x.abs()",
    "x = x.clamp(min={c})",
    "x = x.clamp(-1, 1)",
    "x = x.clamp(max={t})",
    "x = torch.maximum(x, {t})",
    "x = F.leaky_relu(x, 0.25)",
    "x = F.hardtanh(x)",
    "x = F.relu6(x)",
    "x = x.floor()",
    "x = x.sign()",
    "x = torch.where(x > {c}, x, x * 0.5)",
    "x = x - x.amax({axis}, keepdim=True)",
)
SMOOTH = (
    "x = F.silu(x)",
    "x = F.gelu(x)",
    "x = F.gelu(x, approximate='tanh')",
    "x = x.sigmoid()",
    "x = x.tanh()",
    "x = F.softplus(x)",
    "x = F.mish(x)",
    "x = F.elu(x)",
    "x = F.logsigmoid(x)",
    "x = (x * 0.125).exp()",
    "x = x.square()",
    "x = (x * x + 1).rsqrt()",
    "x = (x * x + 1).log()",
    "x = x / (1 + {t} ** 2)",
    "x = x.to(torch.bfloat16).to(x.dtype)",
    "x = x - x.mean({axis}, keepdim=True)",
    "x = x * (x.float().square().mean(-1, keepdim=True) + 1).rsqrt()",
    "x = x / (x.std(-1, keepdim=True) + 1)",
    "x = (g := x.unflatten(-1, (-1, 4))).mul(g.sum(-1, keepdim=True).sigmoid()).flatten(-2)",
    "x = x.softmax(-1)",
    "x = x.cumsum(-1)",
    "x = x.flip({axis})",
    "x = x.nan_to_num().atan()",
)
HALVING = (
    "x = F.silu((h := x.chunk(2, -1))[0]) * h[1]",
    "x = x[..., ::2].sigmoid() * x[..., 1::2]",
    "x = F.glu(x)",
)
ENDINGS = (
    *["x"] * 8,
    "x, x * {t}",
    "x, torch.zeros_like(x) + {t}",
    "x, x.masked_fill({dead}, {c})",
    "torch.cat([x, torch.ones_like(x)], -1)",
    "x.sum({axis})",
    "x, x.mean({axis}, keepdim=True)",
    "x.float().sum()",
    "x.unflatten(-1, (-1, 4)).sum(-1)",
    "x.reshape(-1, 4).sum(-1)",
    "x.reshape(8, -1) + 1",
    "x.mT",
    "x[None] + torch.stack([{t}.expand(x.shape)] * 2)",
)
EXACT_ENDINGS = (
    "x, x > 0",
    "x.amax({axis})",
    "x, x.amin()",
    "x, (x > 0) | {dead}",
    "x.unflatten(-1, (-1, 4)).amax(-1)",
    "x.unflatten(-1, (-1, 2)).prod(-1)",
)


@dataclass
class Program:
    """`source` defines `program(multiply, **tensors)`, which returns a tuple of tensors.

    `multiply(a, b, offs, epilogue)` stands for `epilogue(a @ b)`, or its grouped form.
    """

    source: str
    tensors: dict[str, torch.Tensor]
    autocast: bool

    def function(self):
        scope = {"torch": torch, "F": F, "__name__": __name__}
        exec(self.source, scope)
        return scope["program"]

    def __str__(self):
        listed = [f"{n}: {t.dtype} {list(t.shape)}" for n, t in self.tensors.items()]
        offs = self.tensors["offs"].tolist() if "offs" in self.tensors else None
        return f"{self.source}\n{', '.join(listed)}\noffs {offs}, autocast {self.autocast}"


def random_program(seed, grouped_dtypes):
    return _Writer(seed, grouped_dtypes).program()


class _Writer:
    def __init__(self, seed, grouped_dtypes):
        rng = self.rng = random.Random(seed)
        self.values = torch.Generator().manual_seed(seed)
        self.form = rng.choice(FORMS)
        self.ragged = self.form.startswith("ragged")
        dtypes = grouped_dtypes if self.ragged else (torch.bfloat16, torch.float16, torch.float32)
        self.dtype, self.autocast = rng.choice(dtypes), rng.random() < 0.2
        if self.autocast:  # which casts no operand of `torch._grouped_mm`
            self.dtype = torch.bfloat16 if self.ragged else torch.float32
        self.m = rng.choice([8, 24, 72] if self.ragged else [1, 8, 24, 67])
        self.n, self.groups = rng.choice([8, 16, 40]), rng.choice([1, 3, 4])
        self.training, self.exact = rng.random() < 0.6, True
        self.tensors = {}

    def program(self):
        rng, before = self.rng, self.operands()
        steps = []
        for place in range(rng.randint(0, 4)):
            steps.append(self.step(self.kind(place)))
        second = self.form in ("dense", "ragged_m") and self.n % 8 == 0 and rng.random() < 0.3
        ending = "x" if second else self.filled(rng.choice(ENDINGS + EXACT_ENDINGS * self.exact))
        offs = "offs" if self.ragged else "None"
        lines = [*before, "def epilogue(x):", *[f"    {step}" for step in steps]]
        lines += [f"    return {ending}", f"out = multiply(a, b, {offs}, epilogue)"]
        if second:
            down = self.tensor(*[self.groups] * self.ragged, self.n, 16)
            self.n, self.exact = 16, False
            last = self.step(MASKING if self.ragged and rng.random() < 0.7 else SMOOTH)
            lines += ["def second(x):", f"    {last}", "    return x"]
            lines += [f"out = multiply(out.to(a.dtype), {down}, {offs}, second)"]
        lines += ["return out if isinstance(out, tuple) else (out,)"]
        header = f"def program(multiply, {', '.join(self.tensors)}):\n"
        source = header + textwrap.indent("\n".join(lines), "    ")
        return Program(source, self.tensors, self.autocast)

    def operands(self):
        """Makes `a`, `b` and `offs`, and returns the lines that come before the product."""
        rng, form, m, n, groups = self.rng, self.form, self.m, self.n, self.groups
        k = 24 if form == "ragged_k" else 16
        a = self.halves(*[groups] * (form in ("batched", "folded", "ragged_n")), m, k)
        b = self.halves(*[groups] * (form in ("batched", "ragged_m")), k, n)
        self.leading = [groups] * (form in ("batched", "folded", "ragged_k"))
        match rng.choice(["plain"] * 4 + ["zero rows", "zero weights", "huge"]):
            case "zero rows":
                a[..., ::3, :] = 0
            case "zero weights":
                b.zero_()
            case "huge":
                a *= 64 if self.dtype == torch.float16 else rng.choice([2**8, 2**20, 2**40])
                self.exact = False
        for name, operand in (("a", a), ("b", b)):
            flipped = operand.mT.contiguous().mT if rng.random() < 0.5 else operand
            self.keep(flipped.to(self.dtype), name, trains=rng.random() < 0.85)
        if not self.ragged:
            return []
        size = {"ragged_m": m, "ragged_n": n, "ragged_k": k}[form]
        self.end = rng.choice([0, size, *range(1, size), *[size // 2] * (size // 2)])
        ends = sorted(rng.randint(0, self.end) for _ in range(groups - 1))
        self.keep(torch.tensor([*ends, self.end], dtype=torch.int32), "offs")
        if form == "ragged_m" and rng.random() < 0.4:
            return [self.filled("a = a.masked_fill({dead}, 0)")]
        return []

    def kind(self, place):
        has_tail = self.form in ("ragged_m", "ragged_n")
        if has_tail and self.rng.random() < (0.5 if place == 0 else 0.25):
            return MASKING if self.exact else MASKING[:-2]
        halves = [HALVING] * (self.n % 16 == 0 and self.form != "ragged_n")
        return self.rng.choice([EXACT, EXACT, SMOOTH, SMOOTH, *[JUMPS] * 2 * self.exact, *halves])

    def step(self, kind):
        template = self.rng.choice(kind if self.exact or kind is not MASKING else MASKING[:-2])
        self.exact &= kind is not SMOOTH and kind is not HALVING
        self.n //= 2 if kind is HALVING else 1
        # In place, a step could change what the one before it saved for its gradient.
        in_place = "_(" in template or "+=" in template
        return "x = x.clone(); " * (in_place and self.training) + self.filled(template)

    def filled(self, template):
        makers = {
            "t": lambda: self.tensor(*self.broadcast_shape()),
            "mask": lambda: self.keep(self.halves(*self.broadcast_shape()) > 0),
            "dead": self.dead,
            "c": lambda: self.rng.choice([0.0, 1.0, -0.5, 2.0]),
            "axis": lambda: self.rng.choice([-1, -2]),
        }
        return template.format(
            **{k: make() for k, make in makers.items() if f"{{{k}}}" in template}
        )

    def dead(self):
        if self.form == "ragged_m":
            return self.rng.choice(
                [
                    lambda: "(torch.arange(len(a), device=a.device)[:, None] >= offs[-1])",
                    lambda: self.keep(torch.arange(self.m)[:, None] >= self.end),
                ]
            )()
        return self.keep(torch.arange(self.n) >= (self.end if self.form == "ragged_n" else 3))

    def broadcast_shape(self):
        m, n = self.m, self.n
        return self.rng.choice([(), (n,), (n,), (m, 1), (m, n), (*self.leading, m, n)])

    def halves(self, *shape):
        return torch.randint(-2, 3, shape, generator=self.values) / 2

    def tensor(self, *shape):
        return self.keep(self.halves(*shape).to(self.dtype), trains=self.rng.random() < 0.5)

    def keep(self, tensor, name=None, trains=False):
        name = name or f"t{len(self.tensors)}"
        self.tensors[name] = tensor.to(DEVICE).requires_grad_(trains and self.training)
        return name

"""Sites with scaled and paired operands."""

from gemmtune.core.dtypes import E4M3, E8M0, FP4
from gemmtune.core.epilogue import WHOLE
from gemmtune.core.scaling import Scaling
from support.kernels import site_of

# The scalings of `a` and of `b`.
SCALINGS = {
    "blocks of 128": (Scaling(1, 128), Scaling(128, 128)),
    "blocks of 64": (Scaling(1, 64), Scaling(64, 64)),
    "blocks of 32": (Scaling(1, 32), Scaling(32, 32)),
    "unequal blocks": (Scaling(16, 256), Scaling(32, 64)),
    "per channel": (Scaling(1, WHOLE), Scaling(1, WHOLE)),
    "per tensor": (Scaling(WHOLE, WHOLE), Scaling(WHOLE, WHOLE)),
    "blocks by channels": (Scaling(1, 128), Scaling(1, WHOLE)),
    "e8m0": (Scaling(1, 128, E8M0), Scaling(128, 128, E8M0)),
    "mxfp8": (Scaling(1, 32, E8M0), Scaling(1, 32, E8M0)),
    "only a": (Scaling(1, 128), None),
    "only b": (None, Scaling(128, 128)),
}


def scaled_site(scalings="blocks of 128", form="ragged_m", majors="kk", **options):
    """By default, N and K end in a short block of any size, and no tile fits them."""
    a_scaling, b_scaling = SCALINGS[scalings]
    options = {"n": 144, "k": 272, "groups": 3, "dtype": E4M3} | options
    return site_of(form, majors, a_scaling=a_scaling, b_scaling=b_scaling, **options)


def packed_site(axis, form="ragged_m", a_major="k", **options):
    """A site whose `b` is MXFP4, packed along this axis. By default no tile fits N or K."""
    scaling = Scaling(*((1, 32) if axis == "k" else (32, 1)), E8M0, FP4)
    options = {"n": 160, "k": 288, "groups": 3} | options
    return site_of(form, a_major + axis, b_scaling=scaling, **options)


def spread(scale, axis):
    """Move every other scale along the axis a millionfold away from its neighbours, in place."""
    factors = scale.float().movedim(axis, 0).clone()
    factors[::2] *= 2.0**10
    factors[1::2] /= 2.0**10
    scale.copy_(factors.movedim(0, axis))

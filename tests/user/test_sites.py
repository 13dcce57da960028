"""A call as data: what tells sites apart, and that a site gives its call back."""

import dataclasses
import json
import subprocess
import sys
import textwrap

import pytest
import torch
import triton
import triton.language as tl

import gemmtune
from gemmtune.core import formula
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Site
from gemmtune.core.wire import from_data, to_data
from gemmtune.kernels.user import loading
from gemmtune.kernels.user.access import access_of
from gemmtune.kernels.user.arguments import allocate_arguments, grid_of
from gemmtune.kernels.user.sites import site_of
from support.user_kernels import blocks, by_blocks


@gemmtune.autotune(blocks(16, 64), ["m"])
@triton.jit
def general(a, b, m, n, stride, seed, eps, MODE: tl.constexpr, BLOCK: tl.constexpr):
    tl.store(b, tl.load(a))


def meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta")


def call(a, b=None, **changes):
    b = a if b is None else b
    numbers = {"m": a.numel() // a.shape[-1], "n": a.numel(), "stride": a.stride(0)}
    return {"a": a, "b": b, **numbers, "seed": 12345, "eps": 1e-5, "MODE": "sum"} | changes


def site(arguments, grid=None):
    return site_of(general.definition, arguments, grid or by_blocks(arguments["n"]))[0]


LAYOUTS = {
    "matrix": lambda r: call(meta(r, 256)),
    "vector": lambda r: call(meta(r), m=r),
    "transposed": lambda r: call(meta(48, r).T, meta(48, 80)),
    "sliced": lambda r: call(meta(r, 96)[:, :48], meta(48).expand(r, 48)),
    "batched": lambda r: call(meta(3, r, 48), meta(3 * r, 48), MODE=tl.float16),
    "heads": lambda r: call(meta(2, r, 5, 48).transpose(1, 2), MODE=(1, None, 0.5)),
    "halves": lambda r: call(meta(r, 48), stride=r * 24, num_warps=8),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_one_site_gives_the_call_at_any_row_count(layout):
    first = from_data(Site, json.loads(json.dumps(to_data(site(layout(1001))))))
    assert first.key == site(layout(10_500)).key
    for rows in (1001, 10_500):
        wanted, device = layout(rows), torch.device("meta")
        made = allocate_arguments(general.definition, first.call, rows, device, torch.empty_strided)
        assert {n: plain(v) for n, v in made.items()} == {n: plain(v) for n, v in wanted.items()}
        assert grid_of(first.call, rows)({"BLOCK": 64}) == (triton.cdiv(wanted["n"], 64), 1, 1)


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 48, 80, 96, 256])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_sizes_that_coincide_still_give_the_call_back(layout, rows):
    wanted, device = layout(rows), torch.device("meta")
    found, rows = site_of(general.definition, wanted, by_blocks(wanted["n"]))
    made = allocate_arguments(general.definition, found.call, rows, device, torch.empty_strided)
    assert {n: plain(v) for n, v in made.items()} == {n: plain(v) for n, v in wanted.items()}


def plain(value):
    return (value.dtype, value.shape, value.stride()) if torch.is_tensor(value) else value


def test_what_tells_sites_apart():
    a = meta(100, 48)
    assert site(call(a)).key == site(call(a, seed=7, eps=0.1)).key
    others = [call(a), call(a, m=7), call(a, MODE="max"), call(a.float()), call(meta(100, 64))]
    others += [call(a, meta(48, 100).T), call(a, eps=None), call(a, num_warps=2)]
    keys = [site(arguments).key for arguments in others] + [site(call(a), (100,)).key]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "grid",
    [
        lambda meta: (min(132, triton.cdiv(meta["m"], meta["BLOCK"])), meta["num_warps"]),
        lambda meta: (-(-4800 // meta["BLOCK"]), 2 if meta["BLOCK"] >= 32 else 3, 5),
        lambda meta: (__import__("math").ceil(4800 / meta["BLOCK"]),),
    ],
)
def test_a_grid_becomes_formulas(grid):
    arguments = call(meta(100, 48))
    traced = grid_of(site(arguments, grid).call, 100)
    for block in (1, 16, 32, 4096):
        settings = {"BLOCK": block, "num_warps": 4}
        assert traced(settings) == (*grid(arguments | settings), 1, 1)[:3]


def test_a_grid_counts_by_its_values():
    arguments = call(meta(100, 48))
    assert site(arguments, lambda meta: (-(-meta["n"] // meta["BLOCK"]), 1)) == site(arguments)
    assert site(arguments, lambda meta: ((meta["n"] - 1) // meta["BLOCK"] + 1,)) == site(arguments)
    assert site(arguments, lambda meta: (meta["n"] // meta["BLOCK"],)) != site(arguments)


@pytest.mark.parametrize(
    "text",
    [
        "open('f')",
        "rows.real",
        "[1] * 9",
        "2 ** 99",
        "1 << 99",
        "lambda: 1",
        "(" * 999,
        "1+" * 2999,
    ],
)
def test_a_formula_is_only_arithmetic(text):
    with pytest.raises(InputError, match="formula"):
        dataclasses.replace(site(call(meta(100, 48))).call, grid=(text, "1", "1"))


@pytest.mark.parametrize("text", ["'a' * 99", "1 // 0", "x", "*".join(["9999999999"] * 99)])
def test_a_formula_with_no_value_is_refused(text):
    with pytest.raises(InputError, match="has no value"):
        formula.evaluate(text, {})


@triton.jit
def advanced(pointer, offsets):
    return pointer + tl.load(offsets)


@triton.jit
def put(value, where):
    tl.store(pointer=where, value=value)


@triton.jit
def winding(x, offsets, y, z, total, tiled, described, unused, FLAG: tl.constexpr):
    source, target = advanced(x, offsets), advanced(y, offsets)
    for _ in range(2):
        put(tl.load(source).to(unused.dtype.element_ty), where=target)
        if FLAG:
            target = z
    tl.atomic_add(total, 1)
    block = tl.make_block_ptr(tiled, (8,), (1,), (0,), (8,), (0,))
    tl.store(tl.advance(block, (8,)), described.load([0]))


def test_loads_and_stores_are_followed_through_calls_and_loops():
    access = access_of(winding)
    assert access.written == {"y", "z", "total", "tiled"}
    assert access.read == {"x", "offsets", "total", "described"}


@tl.core._aggregate
class Cell:
    pointer: tl.tensor

    def __init__(self, pointer):
        self.pointer = pointer

    @triton.JITFunction  # Triton 3.6 drops a method that is interpreted
    def fetch(self):
        return tl.load(self.pointer)

    @triton.JITFunction
    def keep(self, value):
        tl.store(self.pointer, value)


@triton.jit
def put_last(value, *pointers):
    tl.store(pointers[-1], value)


@tl.core.builtin
def put_by_hand(value, where, _semantic=None):
    tl.store(where, value, _semantic=_semantic)


PUT = tl.constexpr(put)


@triton.jit
def by_method(x, y, F: tl.constexpr):
    Cell(y).keep(Cell(x).fetch())


@triton.jit
def by_constant(x, y, F: tl.constexpr):
    PUT(tl.load(x), y)


@triton.jit
def by_any_number_of_arguments(x, y, F: tl.constexpr):
    put_last(tl.load(x), y)


@triton.jit
def by_builtin(x, y, F: tl.constexpr):
    put_by_hand(tl.load(x), y)


@triton.jit
def by_item(x, y, F: tl.constexpr):
    F[0](tl.load(x), y)


@triton.jit
def by_field(x, y, F: tl.constexpr):
    F.finish(tl.load(x), y)


@triton.jit
def by_tritons_methods(x, y, F: tl.constexpr):
    for i in range(min(2, 3)):
        (y + i).store((x + i).to(tl.pointer_type(tl.int8)).reshape(1).load().to(y.dtype.element_ty))


@pytest.mark.parametrize(
    "kernel",
    [
        *(by_method, by_constant, by_any_number_of_arguments, by_builtin),
        *(by_item, by_field, by_tritons_methods),
    ],
    ids=lambda kernel: kernel.fn.__name__,
)
def test_a_store_is_seen_however_its_function_is_reached(kernel):
    assert access_of(kernel).written & {"x", "y"} == {"y"}


@gemmtune.autotune(blocks(16), [])
@triton.jit
def to_addresses(table, out, n, BLOCK: tl.constexpr, spare=None):
    address = tl.load(table).to(tl.pointer_type(tl.float32))
    put(1.0, address + n + tl.arange(0, BLOCK))
    tl.store(out, 1.0)


@gemmtune.autotune(blocks(16), [])
@triton.jit
def to_arguments(table, out, n, BLOCK: tl.constexpr, spare=None):
    for i in range(2):
        if i:
            put(1, later)  # noqa: F821
        later = (out + tl.load(table)).to(tl.pointer_type(tl.int32)) + n  # noqa: F841
    if spare is not None:
        tl.store(spare, 1.0)


def test_a_store_to_an_address_that_no_tensor_gives_is_noticed():
    assert to_addresses.definition.stores_elsewhere(["table", "out"])
    assert not to_arguments.definition.stores_elsewhere(["table", "out"])
    assert to_arguments.definition.stores_elsewhere(["table"])  # `out` is a number


MODULE = """
import gemmtune, triton, triton.language as tl
SHIFT = tl.constexpr(1)
def expected(x): return x + 1
@gemmtune.autotune(
    [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 32})],
    reference=lambda args: {"x": expected(args["x"])},
)
@triton.heuristics({"EVEN": lambda args: True})
@triton.jit(do_not_specialize=["x"])
def edited(x, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.store(x, helper(tl.load(x)) * tl.cdiv(1, 1))
@triton.jit
def helper(value):
    return value + SHIFT
"""


def digest_of(text, path):
    path.write_text(text)
    loading._import(str(path))
    return sys.modules.pop(path.stem).edited.definition.source


def test_any_change_to_the_code_changes_the_digest_and_no_comment_does(tmp_path):
    edits = [
        ("cdiv(1, 1)", "cdiv(2, 1)"),
        ("value + SHIFT", "value - SHIFT"),
        ("expr(1)", "expr(2)"),
    ]
    edits += [
        ("x + 1", "x + 2"),
        (": 32", ": 64"),
        ("True", "False"),
        ('do_not_specialize=["x"]', ""),
    ]
    texts = [MODULE, *(MODULE.replace(*edit) for edit in edits)]
    digests = [digest_of(text, tmp_path / f"edit{n}.py") for n, text in enumerate(texts)]
    assert len(set(digests)) == len(texts)
    moved = "\n\n# A note.\n" + MODULE.replace("+ SHIFT", "+  SHIFT  # why").replace("\n", "\r\n")
    assert digest_of(moved, tmp_path / "moved.py") == digests[0]


@pytest.mark.interpreter
def test_compiled_with_no_gpu_a_kernel_has_the_interpreters_digest(tmp_path, monkeypatch):
    interpreted = digest_of(MODULE, tmp_path / "shared.py")
    script = """
        import torch, shared
        from gemmtune.core.target import H100
        from gemmtune.kernels.user.kernel import UserKernel
        from gemmtune.kernels.user.sites import site_of
        from support import user_kernels as kernels

        found = []
        kernels.matmul_kernel.launch = lambda grid, args, kwargs, warmup: found.extend(site_of(
            kernels.matmul_kernel.definition,
            dict(zip(kernels.matmul_kernel.arg_names, args), **kwargs),
            grid,
        ))
        kernels.matmul(torch.ones(200, 64).half(), torch.ones(64, 128).half())
        site, rows = found
        config = list(kernels.matmul_kernel.definition.candidates)[-1].config
        resources = UserKernel(rows=rows).compile(site, config, H100)
        print(shared.edited.definition.source, resources.shared_bytes)
    """
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setenv("PYTHONPATH", ":".join([str(tmp_path), *sys.path]))
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(script)], text=True)
    digest, shared_bytes = output.split()
    assert digest == interpreted
    assert int(shared_bytes) >= 128 * 32 * 2  # a tile of `a`


def test_an_installed_entry_point_is_loaded_and_a_broken_one_is_passed_over(
    tmp_path, monkeypatch, caplog
):
    (tmp_path / "installed_kernels.py").write_text(MODULE.replace("edited", "installed"))
    (info := tmp_path / "ours-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: ours\nVersion: 1.0\n")
    entries = "[gemmtune.kernels]\nbroken = absent_kernels\nours = installed_kernels\n"
    (info / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    loading._import_installed.cache_clear()
    assert "installed" in [definition.name for definition in loading.load()]
    assert "cannot import the kernels in absent_kernels (ModuleNotFoundError" in caplog.text

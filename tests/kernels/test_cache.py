from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmtune.core.target import H100
from gemmtune.kernels.cache import cached
from gemmtune.kernels.cute import binary, kernel
from support.kernels import site_of

BINARY = ({"registers": 40}, b"\x7fELF\n" * 1000)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def never():
    raise AssertionError("compiled again")


def test_a_binary_is_compiled_once():
    assert cached("triton", "key", lambda: BINARY) == BINARY
    assert cached("triton", "key", never) == BINARY


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda b: b[:-1], lambda b: b + b, lambda b: b[:40] + b"\xff" + b[41:]],
)
def test_a_damaged_file_is_a_miss(folder, damage):
    cached("triton", "key", lambda: ({"registers": 1}, b"stale"))
    (path,) = folder.glob("triton/*")
    path.write_bytes(damage(path.read_bytes()))
    assert cached("triton", "key", lambda: BINARY) == BINARY
    assert cached("triton", "key", never) == BINARY


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file, where the folder should be")
    assert cached("triton", "key", lambda: BINARY) == BINARY


def test_concurrent_writers_never_mix_one_binary_with_anothers_facts(folder):
    def use(number):
        return cached("cute", str(number % 4), lambda: ({"n": number}, str(number).encode() * 9999))

    with ThreadPoolExecutor(16) as pool:
        for facts, content in pool.map(use, range(400)):
            assert content == str(facts["n"]).encode() * 9999
    assert len(list(folder.glob("cute/*"))) == 4


def test_a_cute_binary_serves_only_its_own_kind_of_cpu(monkeypatch):
    cute, site, symbols, keys = kernel.CuteKernel(), site_of("dense"), [], set()
    config = cute.space(site, H100)[0]
    monkeypatch.setattr(
        binary, "compile_to_files", lambda v, _, name: (symbols.append(name) or b"", b"")
    )
    monkeypatch.setattr(binary.linking, "link", lambda _: None)
    monkeypatch.setattr(binary, "register_use", lambda _: (168, 0))
    for features in ("x86_64 avx2", "x86_64 avx2 avx512f", "x86_64 avx2"):
        for module in (binary, kernel):
            monkeypatch.setattr(module, "instruction_set", features.__str__)
        cute.compile(site, config, H100)
        keys.add(cute.binary_key(site, config, H100))
    assert len(symbols) == len(keys) == 2

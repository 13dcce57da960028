from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmtune.kernels.cache import cached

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
        for facts, binary in pool.map(use, range(400)):
            assert binary == str(facts["n"]).encode() * 9999
    assert len(list(folder.glob("cute/*"))) == 4

import codecs
import dataclasses
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmtune.core import snapshot
from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Evidence, Winner
from gemmtune.core.snapshot import Snapshot
from gemmtune.core.target import CPU, H100, Target
from gemmtune.core.wire import LookupRequest, Query
from gemmtune.db.store import Store

SITE = Site("ragged_m", "bfloat16", None, 64, 32, groups=2, epilogue=Epilogue.identity("float32"))
FAMILIES = {"triton": {"triton": "3.6.0"}, "library": {"torch": "2.11"}}
GPU = Target(H100, FAMILIES)
UPGRADED = Target(H100, {**FAMILIES, "triton": {"triton": "3.7.0"}})
TRITON = Candidate("triton.tma", {"block_m": 1, "swap": True, "order": "64"})
LIBRARY = Candidate("library.aten", {})
SNAPSHOT = Snapshot(
    "v1.0",
    1e9,
    (
        Winner(Problem(SITE, 16), GPU, LIBRARY, 9.0, 9.0),
        Winner(Problem(SITE, 16), GPU, TRITON, 6.0, 9.0, Evidence(LIBRARY, 1.5, 1.4, 1.6, 30)),
        Winner(Problem(SITE, 64), GPU, TRITON, 20.5),
    ),
)
CONTENT = snapshot.encode(SNAPSHOT)


@pytest.mark.parametrize("target", [GPU, UPGRADED, Target(CPU, FAMILIES), Target(H100, {})])
def test_it_answers_as_the_database_does(target):
    other = dataclasses.replace(SITE, n=8)
    queries = (*(Query(SITE, rows) for rows in (0, 1, 13, 17, 64, 1 << 20)), Query(other, 16))
    request = LookupRequest(target, queries)
    with Store("sqlite://") as store:
        for winner in SNAPSHOT.winners:
            store.promote(winner)
        expected = store.lookup(request).answers
    assert snapshot.decode(CONTENT, "it").lookup(request).answers == expected


@pytest.mark.parametrize(
    "saved",
    [
        CONTENT,
        CONTENT.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + CONTENT,
        CONTENT.decode().encode("utf-16"),
        CONTENT.replace(b"9.0", b"9"),
        json.dumps(json.loads(CONTENT), indent=4, sort_keys=True).encode(),
    ],
)
def test_a_file_as_tools_save_it_reads_whole(saved):
    found = snapshot.decode(saved, "it")
    assert (found, found.digest) == (SNAPSHOT, SNAPSHOT.digest)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut short"),
        (CONTENT[:-40], "cut short"),
        (CONTENT * 2, "cut short"),
        (CONTENT.replace(b"aten", b"\xfften"), "cut short"),
        (b"[" * 100_000, "cut short"),
        (b"[]", "not a snapshot"),
        (CONTENT.replace(b'"block_m":1', b'"block_m":2'), "digest does not match"),
        (CONTENT.replace(b"v1.0", b"../v1"), "cannot name"),
        (CONTENT.replace(b'snapshot": 1', b'snapshot": 2'), "upgrade gemmtune"),
    ],
    ids=range(9),
)
def test_a_damaged_file_is_one_line_and_is_never_overwritten(tmp_path, content, cause):
    path = tmp_path / "pin.json"
    path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        snapshot.read(path)
    with pytest.raises(InputError, match="holds something else"):
        snapshot.write(SNAPSHOT, path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [content]


def test_ranks_that_write_and_read_one_file_never_see_half_of_it(tmp_path):
    def rank(_):
        snapshot.write(SNAPSHOT, tmp_path / "pin.json")
        return snapshot.read(tmp_path / "pin.json")

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(rank, range(16))) == [SNAPSHOT] * 16


def test_a_pin_is_a_file_or_a_name(tmp_path, monkeypatch):
    assert snapshot.pinned() is None
    for pin, path in (("v1.0", snapshot.path_of("v1.0")), (f"{tmp_path}/a b", tmp_path / "a b")):
        monkeypatch.setenv("GEMMTUNE_SNAPSHOT", pin)
        with pytest.raises(InputError, match=r"neither a file|cannot read"):
            snapshot.pinned()
        snapshot.write(SNAPSHOT, path)
        assert snapshot.pinned() == SNAPSHOT


def test_it_needs_neither_torch_nor_sql():
    code = "import sys, gemmtune.core.snapshot; assert not {'torch', 'sqlalchemy'} & {*sys.modules}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_files_head_may_have_floats_and_its_faults_are_named():
    data = json.loads(snapshot.encode(snapshot.Snapshot("monday", 1.0, ())))
    floated = json.dumps(data | {"gemmtune_snapshot": 1.0}).encode()
    assert snapshot.decode(floated, "it").name == "monday"
    with pytest.raises(InputError, match="created_at: "):
        snapshot.decode(json.dumps(data | {"created_at": None}).encode(), "it")

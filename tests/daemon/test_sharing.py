import asyncio
import importlib.util
import json
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from uvicorn.protocols.http.h11_impl import H11Protocol

from gemmtune.core.results import Candidate
from gemmtune.core.wire import LookupRequest, Query, to_data
from gemmtune.daemon.http import connections, server
from gemmtune.daemon.http.lookup import Sharing
from support.stored import GPU, site, winner


def test_requests_share_work_but_none_that_began_before_they_came():
    async def run():
        sharing, began, gate = Sharing(), [], asyncio.Event()

        async def work():
            began.append(number := len(began))
            await gate.wait()
            if number == 0:
                raise ValueError("the first fails")
            return number

        asked = []
        for _ in range(4):
            asked.append(asyncio.create_task(sharing.share("key", work)))
            await asyncio.sleep(0.01)
        asked[1].cancel()  # its client has gone
        gate.set()
        results = await asyncio.gather(*asked, return_exceptions=True)
        await sharing.share(key := frozenset("a body"), work)
        forgotten = weakref.ref(key)
        del key
        assert forgotten() is None
        return results

    first, _, *rest = asyncio.run(run())
    assert (type(first), rest) == (ValueError, [1, 1])


def test_each_rank_gets_the_stores_answer_and_is_counted(daemon, store):
    store.promote(winner(Candidate('tri"ton.\u2028', {"a\\": "</script>"})))
    store.promote(winner(Candidate("triton.tma", {"a\\": '"}\n', "on": True})))
    request = LookupRequest(GPU, (Query(site(), 64), Query(site(), 1), Query(site(8), 1)), False)
    with ThreadPoolExecutor(16) as pool:
        answers = [*pool.map(lambda _: daemon.post("/v1/lookup", json=to_data(request)), range(48))]
    assert all(answer.json() == to_data(store.lookup(request)) for answer in answers)
    assert 'gemmtune_lookups_total{result="hit"} 48.0' in daemon.get("/metrics").text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_answers_without_httptools(running, store, monkeypatch, encoding):
    monkeypatch.setitem(sys.modules, "httptools", None)
    monkeypatch.delitem(sys.modules, "uvicorn.protocols.http.auto")
    spec = importlib.util.find_spec(connections.__name__)
    spec.loader.exec_module(again := importlib.util.module_from_spec(spec))
    assert issubclass(again.HttpProtocol, H11Protocol)
    monkeypatch.setattr(server, "HttpProtocol", again.HttpProtocol)
    store.promote(winner())
    request = LookupRequest(GPU, (Query(site(), 64), Query(site(), 1)), False)
    with running() as daemon:
        answer = daemon.post("/v1/lookup", content=json.dumps(to_data(request)).encode(encoding))
        assert daemon.post("/v1/lookup", content=b" " * (9 << 20)).status_code == 413
    assert answer.json() == to_data(store.lookup(request))

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmtune.core.epilogue import Epilogue
from gemmtune.core.errors import InputError
from gemmtune.core.problem import MAX_SIZE, Site
from gemmtune.core.target import CPU, Device, Target
from gemmtune.core.wire import MAX_QUERIES, LookupRequest, Query, to_data
from gemmtune.db import queue
from gemmtune.db.database import Database

SITE = Site("ragged_m", "bfloat16", None, 1536, 2048, groups=128)


def job_count(daemon):
    return len(daemon.get("/v1/jobs").json()["jobs"])


def test_a_miss_is_queued_and_then_hits(daemon, tuner):
    miss = daemon.lookup(tuner.target, SITE, 100)
    assert (miss["hit"], miss["job"]) == (False, 1)
    assert miss["reason"].startswith("never tuned; ")
    assert daemon.ended(1)["results"][0]["task"]["loads"][0]["rows"] == 100
    hit = daemon.lookup(tuner.target, SITE, 128)
    assert (hit["hit"], [entry["bucket"] for entry in hit["winners"]]) == (True, [128])
    metrics = daemon.get("/metrics").text
    assert 'gemmtune_lookups_total{result="hit"} 1.0' in metrics
    assert 'gemmtune_lookups_total{result="miss"} 1.0' in metrics


def test_many_ranks_with_one_miss_make_one_job(daemon, tuner, store, monkeypatch):
    monkeypatch.setattr(store, "add_trial", print)  # an answer with a block waits for no job
    tuner.may_end.clear()
    with ThreadPoolExecutor(16) as pool:
        answers = list(
            pool.map(lambda rows: daemon.lookup(tuner.target, SITE, rows), range(97, 129))
        )
    assert {(a["job"], a["reason"]) for a in answers} == {(1, "never tuned; queued in job 1")}
    assert (job_count(daemon), daemon.job(1)["total"]) == (1, 1)


def test_a_batch_keeps_its_order_and_makes_one_job(daemon, tuner, monkeypatch):
    daemon.lookup(tuner.target, SITE, 16)
    daemon.ended(1)
    tuner.may_end.clear()
    monkeypatch.setattr(Database, "has_writer", lambda self: False)  # such as a lease's renewal
    queries = tuple(Query(SITE, rows) for rows in (0, 16, MAX_SIZE, 1))
    response = daemon.post("/v1/lookup", json=to_data(LookupRequest(tuner.target, queries)))
    assert [answer["job"] for answer in response.json()["answers"]] == [2, None, 2, 2]
    assert daemon.job(2)["total"] == 2


def test_a_lookup_may_ask_not_to_queue(daemon, tuner):
    assert daemon.lookup(tuner.target, SITE, 16, queue=False)["reason"] == "never tuned"
    assert job_count(daemon) == 0


def test_a_miss_that_failed_is_not_tried_for_ever(daemon, tuner):
    tuner.faults.append(InputError("no kernel takes it"))
    daemon.lookup(tuner.target, SITE, 16)
    daemon.ended(1)
    again = daemon.lookup(tuner.target, SITE, 16)
    assert again["reason"].endswith("not queued again: job 1 failed on it: no kernel takes it")
    assert (again["job"], job_count(daemon)) == (None, 1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"device": Device("NVIDIA A100", 80)}, "not for NVIDIA A100"),
        ({"families": {"triton": {"triton": "3.9.0"}}}, "triton was 3.6.0 and is 3.9.0"),
        ({"families": {}}, "none of the client's kernel families"),
    ],
)
def test_what_this_daemon_cannot_tune_is_not_queued(daemon, tuner, change, reason):
    answer = daemon.lookup(dataclasses.replace(tuner.target, **change), SITE, 16)
    assert reason in answer["reason"]
    assert (answer["job"], job_count(daemon)) == (None, 0)


def test_a_cpu_daemon_queues_only_small_misses(running, tuner):
    tuner.target = Target(CPU, tuner.target.families)
    with running() as daemon:
        assert "a CPU tunes only up to" in daemon.lookup(tuner.target, SITE, 16)["reason"]
        assert daemon.lookup(tuner.target, Site("dense", "float16", None, 64, 64), 16)["job"] == 1


def test_a_full_queue_still_answers(daemon, tuner, monkeypatch):
    monkeypatch.setattr(queue, "MAX_QUEUED", 0)
    assert "the queue is full" in daemon.lookup(tuner.target, SITE, 16)["reason"]


def test_lookups_are_answered_while_the_tuner_starts(running, tuner):
    tuner.may_start.clear()
    with running() as daemon:
        assert daemon.get("/healthz").json()["tuner"] == "starting"
        ours = daemon.lookup(tuner.target, SITE, 16)["job"]
        foreign = daemon.lookup(Target(Device("NVIDIA A100", 80), {}), SITE, 16)["job"]
        tuner.may_start.set()
        assert [daemon.ended(job)["state"] for job in (ours, foreign)] == ["done", "cancelled"]


def test_a_bad_lookup_names_its_field(daemon, tuner):
    body = to_data(LookupRequest(tuner.target, (Query(SITE, 16),)))
    (query,) = body["queries"]
    for queries, cause in [
        ([{**query, "rows": -1}], "queries.0.rows: "),
        ([{**query, "site": {**query["site"], "n": 0}}], "queries.0.site: n is 0"),
        ([query] * (MAX_QUERIES + 1), f"at most {MAX_QUERIES}"),
    ]:
        response = daemon.post("/v1/lookup", json={**body, "queries": queries})
        assert response.status_code == 422
        assert cause in response.json()["detail"]


@pytest.mark.parametrize("style", ["usual", "compact", "indented", "sorted", "decoy"])
def test_any_spelling_of_a_body_gets_the_same_answers(daemon, tuner, style):
    daemon.ended(daemon.lookup(tuner.target, SITE, 100)["job"])
    other = dataclasses.replace(SITE, n=64)
    queries = (Query(other, 128), Query(SITE, 128), Query(SITE, 8))
    data = to_data(LookupRequest(tuner.target, queries, queue=False))
    if style == "decoy":
        data = {"note": data["queries"][1]} | data
    options = {"compact": {"separators": ",:"}, "indented": {"indent": 1}}.get(style, {})
    body = json.dumps(data, sort_keys=style == "sorted", **options)
    answers = daemon.post("/v1/lookup", content=body).json()["answers"]
    found = [(answer["hit"], len(answer["winners"])) for answer in answers]
    assert found == [(False, 0), (True, 1), (False, 1)]


@pytest.mark.parametrize("path", ["site", "site.epilogue", "site.epilogue.nodes.0", "device"])
def test_an_unknown_field_is_refused_by_name(daemon, tuner, path):
    site = dataclasses.replace(SITE, epilogue=Epilogue.identity("float32"))
    body = to_data(LookupRequest(tuner.target, (Query(site, 100),)))
    part = body["target"] if path == "device" else body["queries"][0]
    for step in path.split("."):
        part = part[int(step) if step.isdecimal() else step]
    part["scale_block"] = 128
    response = daemon.post("/v1/lookup", json=body)
    assert response.status_code == 422
    assert f"{path}.scale_block: unknown field" in response.text
    assert job_count(daemon) == 0

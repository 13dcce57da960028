"""Lookups from a real daemon that holds many winners, and is tuning: `python -m service.benchmark`.

Run it in `tests/`. It prints its figures as JSON, and exits 1 if one misses its bound.
"""

import argparse
import asyncio
import http.client
import importlib.util
import itertools
import json
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gemmtune.core.buckets import bucket_of
from gemmtune.core.epilogue import Epilogue, Node, Output
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.target import Target
from gemmtune.core.wire import from_data, to_data
from gemmtune.db import rows
from gemmtune.db.store import Store
from service.daemons import Daemon, until

SITES_A_LOOKUP = 64
BUCKETS = sorted({bucket_of(count) for count in range(16, 3073)})  # 16 of them
SILU = Epilogue((Node("acc"), Node("sigmoid", (0,)), Node("mul", (0, 1))), (Output(2, "bfloat16"),))
P99_MS, SOAK_GROWTH, CLIENT_WAIT_MS = 10.0, 1.05, 190.0
SETTLE_S = 2.0  # between storing the winners and the first lookup
AFTER_ROLLBACK = 200  # lookups
ROLLBACKS = {"a_hundredth": 0.01, "all": 1.0}  # the share of the winners that each changes
CROWD_PROCESSES = min(8, len(os.sched_getaffinity(0)))


def note(stage):
    print(time.strftime("%H:%M:%S"), stage, file=sys.stderr, flush=True)


def site_of(number):
    epilogue = SILU if number % 4 == 0 else None
    return Site("ragged_m", "bfloat16", None, 256 + 8 * number, 2048, 64, epilogue=epilogue)


def winner_of(site, bucket, target, chance):
    sizes = {name: chance.choice((32, 64, 128, 256)) for name in ("block_m", "block_n", "block_k")}
    rest = {"stages": chance.randint(2, 5), "warps": 8, "split_k": 1, "swap_ab": False}
    candidate = Candidate("triton.tma", sizes | rest | {"flatten": True})
    time_us = chance.uniform(10, 1000)
    return Winner(Problem(site, bucket), target, candidate, time_us, 1.2 * time_us)


class Bench:
    def __init__(self, daemon, store):
        self.daemon, self.store, self.chance = daemon, store, random.Random(0)
        self.target = from_data(Target, until(lambda: daemon.get("/v1/status")["target"]))
        self.sites, self._texts = [], []
        self._head = f'{{"target": {json.dumps(to_data(self.target))}, "queries": ['
        self.address = daemon.http.base_url.host, daemon.http.base_url.port

    def grow_to(self, winners):
        """Store winners for new sites until there are this many. Returns the sites' numbers."""
        numbers = range(len(self.sites), winners // len(BUCKETS))
        new = [*map(site_of, numbers)]
        self.sites += new
        self._texts += [json.dumps(to_data(site)) for site in new]
        self.store_winners([*itertools.product(new, BUCKETS)])
        time.sleep(SETTLE_S)
        return numbers

    def store_winners(self, places):
        for batch in rows.batches(places):
            made = [winner_of(*at, self.target, self.chance) for at in batch]
            with self.store.database.write() as connection:
                rows.put_winners(connection, made)

    def trials(self):
        with self.store.database.read() as connection:
            return connection.exec_driver_sql("SELECT count(*) FROM trials").scalar()

    def start_tuning(self):
        """Queue enough problems to keep the daemon tuning through a soak."""
        sizes = itertools.product((16, 32, 64, 128), range(40, 129, 8), range(40, 129, 8))
        problems = [{"op": "mm", "m": m, "n": n, "k": k} for m, n, k in sizes]
        job = {"problems": problems, "budget": 86400}
        self.daemon.http.post("/v1/jobs", json=job).raise_for_status()

    def body(self, numbers=None, more=()):
        numbers = numbers or self.chance.sample(range(len(self.sites)), SITES_A_LOOKUP)
        queries = [(self._texts[number], self.chance.choice(BUCKETS)) for number in numbers]
        queries += [(json.dumps(to_data(site)), 16) for site in more]
        text = ",".join(f'{{"site": {site}, "rows": {count}}}' for site, count in queries)
        return (self._head + text + "]}").encode()

    def lookup_ms(self, body):
        """Time one lookup as the ops send it: on a new connection, to the answer's last byte."""
        started = time.perf_counter()
        connection = http.client.HTTPConnection(*self.address, timeout=240)
        connection.request("POST", "/v1/lookup", body)
        answer = connection.getresponse().read()
        elapsed_ms = 1000 * (time.perf_counter() - started)
        connection.close()
        assert answer.count(b'"hit":true') == body.count(b'"rows"'), answer[:300]
        return elapsed_ms

    def promote(self):
        at = self.chance.choice(self.sites), self.chance.choice(BUCKETS)
        self.store.promote(winner_of(*at, self.target, self.chance))

    def first_reads(self, numbers):
        starts, cpu_s = range(0, len(numbers), SITES_A_LOOKUP), self.daemon.cpu_s()
        times_ms = [self.lookup_ms(self.body(numbers[at : at + SITES_A_LOOKUP])) for at in starts]
        return _spread(times_ms) | {"cpu_ms": 1000 * (self.daemon.cpu_s() - cpu_s) / len(starts)}

    def lookups(self, count):
        times_ms, cpu_s = [], self.daemon.cpu_s()
        for number in range(count):
            if number % 20 == 0:
                self.promote()
            times_ms.append(self.lookup_ms(self.body()))
        return _spread(times_ms) | {"cpu_ms": 1000 * (self.daemon.cpu_s() - cpu_s) / count}

    def lookups_beside(self, *paths):
        """Time lookups while each of these routes is being answered, after a promotion."""
        times_ms = []
        with ThreadPoolExecutor(1) as pool:
            for path in paths:
                self.promote()
                other = pool.submit(self.daemon.http.get, path)
                times_ms.append(self.lookup_ms(self.body()))
                while not other.done():
                    times_ms.append(self.lookup_ms(self.body()))
                other.result().raise_for_status()
        return _spread(times_ms)

    def rollback(self, name, share):
        """Time hits during and after a rollback of this share of the winners, and its undo."""
        web = self.daemon.http
        web.post("/v1/snapshots", json={"name": name}).raise_for_status()
        places = [*itertools.product(self.sites, BUCKETS)]
        self.store_winners(self.chance.sample(places, int(share * len(places))))
        figures = {}
        with ThreadPoolExecutor(1) as pool:
            for step in ("rollback", "undo"):
                time.sleep(2 * SETTLE_S)
                started = time.perf_counter()
                done = pool.submit(web.post, f"/v1/snapshots/{name}/rollback")
                during_ms = [self.lookup_ms(self.body())]
                while not done.done():
                    during_ms.append(self.lookup_ms(self.body()))
                seconds, answer = time.perf_counter() - started, done.result().json()
                after_ms = [self.lookup_ms(self.body()) for _ in range(AFTER_ROLLBACK)]
                name = answer["undo"]
                figures[step] = {
                    "withdrawn": answer["withdrawn"],
                    "seconds": seconds,
                    "during": _spread(during_ms),
                    "after": _spread(after_ms),
                }
        return figures

    def crowd(self, bodies):
        """Time lookups from many clients that all connect at the same moment."""
        forking = multiprocessing.get_context("fork")
        start, results = forking.Barrier(CROWD_PROCESSES), forking.Queue()

        def some(bodies):
            start.wait()
            results.put(asyncio.run(_ask_together(self.address, bodies)))

        cpu_s = self.daemon.cpu_s()
        shares = [bodies[at::CROWD_PROCESSES] for at in range(CROWD_PROCESSES)]
        processes = [forking.Process(target=some, args=(it,), daemon=True) for it in shares]
        for process in processes:
            process.start()
        whole = [ms for _ in processes for ms in results.get(timeout=300)]
        for process in processes:
            process.join()
        return {
            "answered": len(whole),
            "in_time": sum(ms <= CLIENT_WAIT_MS for ms in whole),
            "last_ms": max(whole, default=None),
            "cpu_ms": 1000 * (self.daemon.cpu_s() - cpu_s),
        }

    def one_job(self, clients):
        """Time a crowd of equal lookups with one miss, and count the jobs that they make."""

        def jobs():
            return sum(job["origin"] == "lookup" for job in self.daemon.get("/v1/jobs")["jobs"])

        before = jobs()
        missed = Site("dense", "bfloat16", None, 24 + before, 24)
        figures = self.crowd([self.body(range(SITES_A_LOOKUP - 1), [missed])] * clients)
        return figures | {"jobs": until(lambda: jobs() - before)}  # it may be queued just after

    def route_cpu_s(self, path, repeats):
        """The daemon's least CPU time for a route, each time after a promotion."""
        times_s = []
        for _ in range(repeats):
            self.promote()
            cpu_s = self.daemon.cpu_s()
            self.daemon.http.get(path).raise_for_status()
            times_s.append(self.daemon.cpu_s() - cpu_s)
        return min(times_s)

    def _is_tuning(self):
        return self.daemon.get("/v1/status")["workers"][0]["state"] == "tuning"

    def measure(self, winners, lookups, clients):
        note(f"storing {winners} winners")
        new, trials = self.grow_to(winners), until(self.trials, 600)
        note("lookups")
        figures = {"first_reads": self.first_reads(new), "lookups": self.lookups(lookups)}
        figures["memory_mib"] = self.daemon.memory_mib()
        note("crowds")
        figures["one_job"] = self.one_job(clients)
        figures["many_jobs"] = self.crowd([self.body() for _ in range(clients)])
        note("other routes")
        repeats = {"/v1/status": 3, "/metrics": 2, "/": 2, "/v1/snapshot": 2}
        figures["beside_scrapes"] = self.lookups_beside("/metrics", "/", "/v1/status")
        figures["cpu_s"] = {path: self.route_cpu_s(path, count) for path, count in repeats.items()}
        figures["trials_meanwhile"] = self.trials() - trials
        figures["tuning"] = figures["trials_meanwhile"] > 0 or self._is_tuning()
        return figures

    def soak(self, seconds):
        """Lookups, promotions, observations, jobs, refusals and scrapes, and the memory in use."""
        web, started = self.daemon.http, time.monotonic()
        memory_mib, times_ms, scrape_at = [], [], 0.0
        while (elapsed_s := time.monotonic() - started) < seconds:
            times_ms += [self.lookup_ms(self.body()) for _ in range(20)]
            self.promote()
            sizes = [self.chance.randrange(16) for _ in range(64)]
            site = to_data(self.chance.choice(self.sites))
            seen = [{"site": site, "samples": [{"rows": 1024, "sizes": sizes}]}]
            report = {"target": to_data(self.target), "observations": seen}
            web.post("/v1/observations", json=report).raise_for_status()
            problem = {"op": "mm", "m": 8, "n": self.chance.randint(1, 128), "k": 8}
            job = web.post("/v1/jobs", json=problem).json()["id"]
            web.post(f"/v1/jobs/{job}/cancel").raise_for_status()
            assert web.post("/v1/lookup", content=self.body()[:-2]).status_code == 400
            if elapsed_s >= scrape_at:
                scrape_at = elapsed_s + 15
                web.get("/metrics").raise_for_status()
            memory_mib.append(self.daemon.memory_mib())
            time.sleep(0.1)
        count = len(memory_mib)
        thirds = [memory_mib[i * count // 3 : (i + 1) * count // 3 + 1] for i in range(3)]
        return {"seconds": seconds, "memory_mib_by_third": [*map(statistics.median, thirds)]} | {
            "lookups": _spread(times_ms)
        }


async def _ask_together(address, bodies):
    """The milliseconds until each whole answer."""

    async def ask(body):
        reader, writer = await asyncio.open_connection(*address, limit=1 << 20)
        head = "POST /v1/lookup HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        answer = await reader.read()
        writer.close()
        return 1000 * (time.perf_counter() - started), answer

    started = time.perf_counter()
    answers = await asyncio.gather(*map(ask, bodies))
    return [
        ms
        for (ms, answer), body in zip(answers, bodies, strict=True)
        if answer.count(b'"hit"') == body.count(b'"rows"') and answer.endswith(b"}")
    ]


def _spread(times_ms):
    ordered = sorted(times_ms)
    at = {"p50_ms": 0.5, "p99_ms": 0.99}
    return {"count": len(ordered)} | {k: ordered[int(q * len(ordered))] for k, q in at.items()}


def measure(sizes, lookups, clients, soak_s, ranks=0, rollbacks=ROLLBACKS):
    """The figures at each number of winners, as one daemon's store grows.

    The last also has the soak, the start of a job of `ranks` ranks, and the rollbacks.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with tempfile.TemporaryDirectory(prefix="gemmtune-benchmark-") as folder:
        url, log = f"sqlite:///{folder}/bench.db", Path(folder, "log")
        with Store(url) as store, Daemon("--db", url, log=log) as daemon:
            note("starting")
            bench = Bench(daemon.listening(), store)
            bench.start_tuning()
            figures = [bench.measure(winners, lookups, clients) for winners in sizes]
            if soak_s:
                note("soak")
                figures[-1]["soak"] = bench.soak(soak_s)
            if ranks:
                note(f"a job of {ranks} ranks")
                from service import jobs  # only now, since torch would weigh on the crowds' forks

                figures[-1]["ranks"] = jobs.measure(str(daemon.http.base_url), store, ranks)
                figures[-1]["ranks"]["failed"] = jobs.failures(figures[-1]["ranks"])
            note("rollbacks")
            figures[-1]["rollbacks"] = {n: bench.rollback(n, it) for n, it in rollbacks.items()}
            return figures


def growth(small, large):
    def cost(figures):
        lookup_ms, memory_mib = figures["lookups"]["cpu_ms"], figures["memory_mib"]
        return figures["cpu_s"] | {"lookup": lookup_ms, "memory": memory_mib}

    return {name: value / cost(small)[name] for name, value in cost(large).items()}


def failures(small, large, clients):
    found = [f"{name} grew too fast" for name, times in growth(small, large).items() if times > 10]
    checks = {
        f"p99 is over {P99_MS:g} ms": large["lookups"]["p99_ms"] < P99_MS,
        "a client got no answer": all(
            large[crowd]["answered"] == clients for crowd in ("one_job", "many_jobs")
        ),
        "one miss did not make one job": large["one_job"]["jobs"] == 1,
        "the daemon was not tuning": large["tuning"],
    }
    for name, steps in large["rollbacks"].items():
        worst_ms = max(step["during"]["p99_ms"] for step in steps.values())
        checks[f"p99 is over {P99_MS:g} ms during the rollback of {name}"] = worst_ms < P99_MS
    found += large["ranks"]["failed"] if "ranks" in large else []
    if "soak" in large:
        _, middle, last = large["soak"]["memory_mib_by_third"]
        checks["memory grew in the soak"] = last <= SOAK_GROWTH * middle
    return found + [cause for cause, passed in checks.items() if not passed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--winners", type=int, default=100_000)
    parser.add_argument("--lookups", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=512)
    parser.add_argument("--ranks", type=int, default=512, help="of one job; 0 is none")
    parser.add_argument("--soak", type=float, default=600, metavar="SECONDS", help="0 is none")
    options = parser.parse_args()
    if options.soak < 0 or options.winners < 10 * SITES_A_LOOKUP * len(BUCKETS):
        parser.error("give a soak of 0 s or more, and at least 10240 winners")
    sizes = options.winners // 10, options.winners
    small, large = measure(sizes, options.lookups, options.clients, options.soak, options.ranks)
    report = {
        "parser": "httptools" if importlib.util.find_spec("httptools") else "h11",
        **dict(zip(sizes, (small, large), strict=True)),
        "growth": growth(small, large),
        "failed": failures(small, large, options.clients),
    }
    rounded = json.loads(json.dumps(report), parse_float=lambda text: round(float(text), 3))
    print(json.dumps(rounded, indent=2))
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())

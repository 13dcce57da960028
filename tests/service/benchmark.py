"""Lookups from a real daemon that holds many winners, and is tuning: `python -m service.benchmark`.

Run it in `tests/`. It prints its figures as JSON, and exits 1 if one misses its bound.
"""

import argparse
import asyncio
import http.client
import itertools
import json
import random
import resource
import statistics
import sys
import tempfile
import time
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
    def __init__(self, daemon, store, winners):
        self.daemon, self.store, self.chance = daemon, store, random.Random(0)
        self.target = from_data(Target, until(lambda: daemon.get("/v1/status")["target"]))
        self.sites = [site_of(number) for number in range(winners // len(BUCKETS))]
        self._texts = [json.dumps(to_data(site)) for site in self.sites]
        self._head = f'{{"target": {json.dumps(to_data(self.target))}, "queries": ['
        self.address = daemon.http.base_url.host, daemon.http.base_url.port
        for batch in rows.batches([*itertools.product(self.sites, BUCKETS)]):
            with store.database.write() as connection:
                rows.put_winners(
                    connection, [winner_of(*at, self.target, self.chance) for at in batch]
                )

    def trials(self):
        with self.store.database.read() as connection:
            return connection.exec_driver_sql("SELECT count(*) FROM trials").scalar()

    def start_tuning(self):
        tokens = [1, 4, 16, 64, 128]
        job = {"source": "qwen3-30b", "tokens": tokens, "backward": True, "budget": 86400}
        self.daemon.http.post("/v1/jobs", json=job).raise_for_status()
        until(self.trials, 600)

    def body(self, numbers=None, more=()):
        numbers = numbers or self.chance.sample(range(len(self.sites)), SITES_A_LOOKUP)
        queries = [(self._texts[number], self.chance.choice(BUCKETS)) for number in numbers]
        queries += [(json.dumps(to_data(site)), 16) for site in more]
        text = ",".join(f'{{"site": {site}, "rows": {count}}}' for site, count in queries)
        return (self._head + text + "]}").encode()

    def lookup_ms(self, body):
        """As the ops ask: on a new connection, until the answer's last byte."""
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

    def first_reads(self):
        starts = range(0, len(self.sites), SITES_A_LOOKUP)
        numbers = range(len(self.sites))
        return _spread(
            [self.lookup_ms(self.body(numbers[at : at + SITES_A_LOOKUP])) for at in starts]
        )

    def lookups(self, count):
        times_ms, cpu_s = [], self.daemon.cpu_s()
        for number in range(count):
            if number % 20 == 0:
                self.promote()
            times_ms.append(self.lookup_ms(self.body()))
        return _spread(times_ms) | {"cpu_ms": 1000 * (self.daemon.cpu_s() - cpu_s) / count}

    def crowd(self, bodies):
        """Each client connects and asks at the same moment."""

        async def ask(body):
            reader, writer = await asyncio.open_connection(*self.address)
            head = "POST /v1/lookup HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            answer = await reader.read()
            writer.close()
            return 1000 * (time.perf_counter() - started), answer

        async def everyone():
            return await asyncio.gather(*map(ask, bodies))

        started, cpu_s = time.perf_counter(), self.daemon.cpu_s()
        answers = asyncio.run(everyone())
        whole = [
            ms
            for (ms, answer), body in zip(answers, bodies, strict=True)
            if answer.count(b'"hit"') == body.count(b'"rows"') and answer.endswith(b"}")
        ]
        return {
            "answered": len(whole),
            "in_time": sum(ms <= CLIENT_WAIT_MS for ms in whole),
            "last_ms": max(ms for ms, _ in answers),
            "cpu_ms": 1000 * (self.daemon.cpu_s() - cpu_s),
        }

    def one_job(self, clients):
        """The ranks of one job: equal lookups, with one miss."""
        body = self.body(range(SITES_A_LOOKUP - 1), [Site("dense", "bfloat16", None, 24, 24)])
        figures = self.crowd([body] * clients)
        jobs = self.daemon.get("/v1/jobs")["jobs"]
        return figures | {"jobs": sum(job["origin"] == "lookup" for job in jobs)}

    def slow_routes(self):
        """The daemon's CPU seconds for what reads all the winners."""
        figures = {}
        for path in ("/v1/status", "/metrics", "/v1/snapshot"):
            self.promote()
            cpu_s = self.daemon.cpu_s()
            self.daemon.http.get(path).raise_for_status()
            figures[path] = self.daemon.cpu_s() - cpu_s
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


def _spread(times_ms):
    ordered = sorted(times_ms)
    at = {"p50_ms": 0.5, "p99_ms": 0.99}
    return {"count": len(ordered)} | {k: ordered[int(q * len(ordered))] for k, q in at.items()}


def measure(winners, lookups, clients, soak_s):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    with tempfile.TemporaryDirectory(prefix="gemmtune-benchmark-") as folder:
        url, log = f"sqlite:///{folder}/bench.db", Path(folder, "log")
        with Store(url) as store, Daemon("--db", url, log=log) as daemon:
            bench = Bench(daemon.listening(), store, winners)
            bench.start_tuning()
            trials = bench.trials()
            figures = {"first_reads": bench.first_reads(), "lookups": bench.lookups(lookups)}
            figures["memory_mib"] = daemon.memory_mib()
            figures["one_job"] = bench.one_job(clients)
            figures["many_jobs"] = bench.crowd([bench.body() for _ in range(clients)])
            figures["cpu_s"] = bench.slow_routes()
            if soak_s:
                figures["soak"] = bench.soak(soak_s)
            figures["trials_meanwhile"] = bench.trials() - trials
            figures["tuning"] = daemon.get("/v1/status")["workers"][0]["state"] == "tuning"
            return figures


def failures(small, large, ratio, clients):
    def cost(figures):
        # The kernel counts CPU time in steps of 10 ms.
        routes = {path: max(cpu_s, 0.01) for path, cpu_s in figures["cpu_s"].items()}
        return routes | {"lookup": figures["lookups"]["cpu_ms"], "memory": figures["memory_mib"]}

    found = [f"{k} grew too fast" for k, v in cost(large).items() if v > ratio * cost(small)[k]]
    _, middle, last = large["soak"]["memory_mib_by_third"]
    checks = {
        f"p99 is over {P99_MS:g} ms": large["lookups"]["p99_ms"] < P99_MS,
        "a client got no answer": all(
            large[crowd]["answered"] == clients for crowd in ("one_job", "many_jobs")
        ),
        "one miss did not make one job": large["one_job"]["jobs"] == 1,
        "memory grew in the soak": last <= SOAK_GROWTH * middle,
        "the daemon was not tuning": large["tuning"],
    }
    return found + [cause for cause, passed in checks.items() if not passed]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--winners", type=int, default=100_000)
    parser.add_argument("--lookups", type=int, default=3000)
    parser.add_argument("--clients", type=int, default=512)
    parser.add_argument("--soak", type=float, default=600, metavar="SECONDS")
    options = parser.parse_args()
    if options.soak <= 0 or options.winners < 10 * SITES_A_LOOKUP * len(BUCKETS):
        parser.error("give a soak of over 0 s, and at least 10240 winners")
    small = measure(options.winners // 10, options.lookups, options.clients, 0)
    large = measure(options.winners, options.lookups, options.clients, options.soak)
    failed = failures(small, large, 10, options.clients)
    report = {options.winners // 10: small, options.winners: large, "failed": failed}
    rounded = json.loads(json.dumps(report), parse_float=lambda text: round(float(text), 2))
    print(json.dumps(rounded, indent=2))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

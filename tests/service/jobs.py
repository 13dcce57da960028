"""Simulated jobs: ranks as threads, each with the product's own table, over a real TCPStore.

`measure` starts a job of many ranks against a daemon, and again against one that never answers.
"""

import collections
import contextlib
import gc
import logging
import multiprocessing
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import torch.distributed as dist

from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Winner
from gemmtune.core.target import CPU
from gemmtune.kernels import registry
from gemmtune.runtime import client, delegates
from gemmtune.runtime.distributed import Member
from gemmtune.runtime.sampling import Meter
from gemmtune.runtime.winners import Table

SITES = [Site("dense", "bfloat16", None, 48 * number, 80) for number in range(1, 9)]
ROWS = 64
PROCESSES = min(8, max(2, len(os.sched_getaffinity(0))))
LIMIT_S = 300


def serve_store():
    """torch would listen on every interface, so it is given a socket."""
    listener = socket.create_server(("127.0.0.1", 0))
    port, options = listener.getsockname()[1], {"wait_for_workers": False}
    return dist.TCPStore(
        "127.0.0.1", port, None, True, master_listen_fd=listener.detach(), **options
    )


class SimulatedJob:
    """A job of `ranks` ranks. It loads no kernel, and reads the environment as a job does.

    Given another process's store at `port`, it runs only the ranks in `local`. The ranks of one
    process share a connection, since torch resolves a host name for each that it makes.
    """

    def __init__(self, ranks, port=None, local=None):
        self.size = ranks
        self.store = (
            dist.TCPStore("127.0.0.1", port, wait_for_workers=False) if port else serve_store()
        )
        self.stores = dict.fromkeys(local or range(ranks), self.store)
        self.tables = {}
        self.restart()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def restart(self):
        """New processes on the surviving store."""
        self.close()
        for rank in self.stores:
            member = Member(lambda rank=rank: self.stores[rank], rank, self.size, True)
            self.tables[rank] = Table(lambda member=member: member)
            self.tables[rank].by_itself = False

    def close(self):
        for table in self.tables.values():
            table.reporter.close()
            table.lookups.leave()

    def each(self, function, ranks=None):
        """The results of `function(rank, table)`, which these ranks, or all, run at once."""
        ranks = list(self.tables if ranks is None else ranks)
        with ThreadPoolExecutor(len(ranks)) as pool:
            start = threading.Barrier(len(ranks))

            def run(rank):
                start.wait()
                return function(rank, self.tables[rank])

            return list(pool.map(run, ranks))

    def choices(self, site, rows, ranks=None, device=CPU):
        """The candidate that each rank runs there."""
        return self.each(lambda _, table: table.choice_for(site, rows, device)[0], ranks)

    def refresh(self, ranks=None, group=None, wait=True):
        """What `refresh` returns on each of the ranks that call it."""
        return self.each(lambda _, table: table.switch.refresh(group, wait), ranks)


class Relay:
    """Counts the requests to a daemon by their route. With no `url`, it never answers them."""

    def __init__(self, url):
        self.requests, self._upstream = collections.Counter(), url and urlsplit(url)
        self._server = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._counting = threading.Lock()
        self.url = f"http://127.0.0.1:{self._server.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(
                    target=self._serve, args=self._server.accept(), daemon=True
                ).start()

    def _serve(self, caller, _):
        with caller, contextlib.suppress(OSError):
            head = caller.recv(1 << 16)
            while not self._upstream and not head.endswith(b"}") and (more := caller.recv(1 << 16)):
                head += more
            is_probe = not self._upstream and b'"queue": false' in head  # no rank waits for one
            route = "probe" if is_probe else head.split()[1].decode().rpartition("/")[2]
            with self._counting:
                self.requests[route] += 1
            if not self._upstream:
                return _copy(caller, None)
            with socket.create_connection((self._upstream.hostname, self._upstream.port)) as daemon:
                daemon.sendall(head)
                threading.Thread(target=_copy, args=(daemon, caller), daemon=True).start()
                _copy(caller, daemon)
        return None


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            if sink:
                sink.sendall(data)
        if sink:
            sink.shutdown(socket.SHUT_WR)


class _Warnings(logging.Handler):
    """Counts warnings by the thread that logs them: in a start, each rank has one."""

    def __init__(self):
        super().__init__(logging.WARNING)
        self.by_thread = collections.Counter()

    def emit(self, record):
        self.by_thread[record.thread] += 1


def _start_ranks(size, port, local, url, wait_s, together, results):
    """In a process of its own. Each rank meets every site, from a different one on."""
    os.environ["GEMMTUNE_URL"], client.NETWORK_WAIT_S = url, wait_s
    logger, warnings = logging.getLogger("gemmtune"), _Warnings()
    logger.handlers, logger.propagate = [warnings], False

    def start(rank, table):
        start_s, first = time.monotonic(), rank % len(SITES)
        keys = {s: table.choice_for(s, ROWS, CPU)[0].key for s in SITES[first:] + SITES[:first]}
        return tuple(keys[site] for site in SITES), time.monotonic() - start_s

    def report(rank, table):
        meters = [Meter(it.site, it.target, ROWS, calls=1) for it in table.states.values()]
        for meter in meters:
            table.reporter.watch(meter)
        deadline = time.monotonic() + LIMIT_S
        while not all(meter.reported for meter in meters) and time.monotonic() < deadline:
            time.sleep(0.2)

    with SimulatedJob(size, port, local) as job:
        together.wait(LIMIT_S)
        started = job.each(start)
        most_warnings = max(warnings.by_thread.values(), default=0)
        if not most_warnings:
            job.each(report)
        results.put((started, most_warnings))


def start_job(url, ranks, wait_s):
    """Start all ranks at once, and have each report a call. With no `url`, the daemon is silent."""
    gc.collect()  # a fork that frees an earlier job's store server aborts
    forking, server = multiprocessing.get_context("fork"), serve_store()
    count = min(PROCESSES, ranks)
    together, results = forking.Barrier(count), forking.Queue()
    with Relay(url) as relay:
        common = relay.url, wait_s, together, results
        shares = [(ranks, server.port, range(at, ranks, count), *common) for at in range(count)]
        processes = [forking.Process(target=_start_ranks, args=it, daemon=True) for it in shares]
        for process in processes:
            process.start()
        parts = [results.get(timeout=LIMIT_S) for _ in processes]
        for process in processes:
            process.join()
    started = [rank for part, _ in parts for rank in part]
    return [keys for keys, _ in started], {
        "lookups": relay.requests["lookup"],
        "reports": relay.requests["observations"],
        "most_warnings": max(warnings for _, warnings in parts),
        "slowest_start_s": max(seconds for _, seconds in started),
    }


def _warm_up():
    """Fill the caches that a process fills once, which all its threads would otherwise fill."""
    with SimulatedJob(2) as job:
        for table in job.tables.values():
            table.client.ask = lambda *_: None
        job.choices(SITES[0], ROWS)


def measure(url, store, ranks, wait_s=client.NETWORK_WAIT_S):
    """The figures of jobs that start against the daemon at `url`, whose database is `store`."""
    _warm_up()
    target = registry.target_for(CPU)
    winners = [registry.default_candidate(site, ROWS, CPU, "triton") for site in SITES]
    defaults = [registry.default_candidate(site, ROWS, CPU) for site in SITES]
    for site, candidate in zip(SITES, winners, strict=True):
        store.promote(Winner(Problem(site, ROWS), target, candidate, 10.0, 20.0))

    def figures(url, ranks, wait_s):
        chosen, counts = start_job(url, ranks, wait_s)
        shares = {"on_winners": winners, "on_defaults": defaults}
        found = {name: chosen.count(tuple(c.key for c in it)) for name, it in shares.items()}
        return {"ranks": ranks} | found | counts

    return {
        "few": figures(url, 2, wait_s),
        "many": figures(url, ranks, wait_s),
        "daemon_down": figures(None, ranks, client.NETWORK_WAIT_S),
    }


def failures(figures):
    few, many, down = figures["few"], figures["many"], figures["daemon_down"]
    # A report covers all that its rank has to say, and each site has one reporter a seat.
    most_reports = len(SITES) * delegates.REPORTERS
    checks = {
        "a rank did not start on its winners": many["on_winners"] == many["ranks"],
        "lookups grew with the ranks": many["lookups"] <= few["lookups"] <= len(SITES),
        "reports grew with the ranks": 0 < many["reports"] <= most_reports,
        "with no daemon, a rank did not start on defaults": down["on_defaults"] == down["ranks"],
        "a silent daemon was not waited for just once": down["lookups"] == 1,
        "a silent daemon did not cost a rank one warning": down["most_warnings"] == 1,
    }
    return [cause for cause, passed in checks.items() if not passed]

"""Seeded mixes of promotions, blocks, validations, snapshots, rollbacks, restarts and refreshes.

A real daemon serves a job of two simulated ranks. Only the launches of a validation are scripted.
"""

import contextlib
import dataclasses
import itertools
import random
import threading

import pytest
import torch

from gemmtune.core import snapshot as files
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.snapshot import Block
from gemmtune.core.target import CPU
from gemmtune.core.wire import LookupRequest, LookupResponse, Query, from_data, to_data
from gemmtune.daemon import defaults, maintenance
from gemmtune.daemon.validation import runner
from gemmtune.daemon.validation.launch import Launcher
from gemmtune.db import validations
from gemmtune.db.store import Store
from gemmtune.kernels import registry
from gemmtune.runtime import client
from gemmtune.validate.sites.findings import Finding
from service.jobs import SimulatedJob
from support.sampling import FULL
from support.stored import looked_up

TARGET = registry.target_for(CPU)
SITES = [Site("dense", "bfloat16", None, 64, k) for k in (64, 128)]
PROBLEMS = [Problem(site, bucket) for site in SITES for bucket in (48, 64)]
SPACE = registry.kernel_named("triton.pointer").space(SITES[0], CPU)
CANDIDATES = [Candidate("library.aten", {}), *(Candidate("triton.pointer", c) for c in SPACE[:7])]
STEPS = 120
WEIGHTS = {
    "promote": 12,
    "roll_back": 7,
    "snapshot": 4,
    "validate": 3,
    "block": 3,
    "refresh": 3,
    "change_the_policy": 3,
    "restart_the_job": 1,
    "restart_the_daemon": 1,
    "refresh_from_a_lost_database": 1,
}


def request(stamp=None):
    return LookupRequest(TARGET, tuple(Query(site, 64) for site in SITES), False, stamp)


def winners_in(response):
    pairs = zip(SITES, response.answers, strict=True)
    return {Problem(s, it.bucket): it.candidate for s, answer in pairs for it in answer.winners}


def blocks_in(response):
    pairs = zip(SITES, response.answers, strict=True)
    return {(Problem(s, it.bucket), it.candidate) for s, answer in pairs for it in answer.blocked}


class Machine:
    """Each step acts and checks its own outcome. `check` holds after all of them.

    `blocked` and `launched` hold the (problem, candidate) pairs that were, and that passed.
    """

    def __init__(self, seed, running, store, monkeypatch, stack):
        self.chance, self.running, self.store = random.Random(seed), running, store
        self.monkeypatch, self.serving = monkeypatch, stack.enter_context(contextlib.ExitStack())
        self.blocked, self.launched, self.snapshots, self.by_stamp = set(), set(), {}, {}
        self.blocked_by_hand = set()  # which widens a validation's block to every version
        self.times_us, self.validated_only = itertools.count(1.0), False
        self.reader = stack.enter_context(Store.open_existing(store.database.url))
        self.start_daemon(None)
        self.identity, self.job = self.ask().database, stack.enter_context(SimulatedJob(ranks=2))
        self.check_the_job_has_caught_up(winners_too=True)

    def start_daemon(self, validated_only):
        self.serving.close()
        daemon = self.running(validated_only=validated_only, workloads=(), recheck_every_s=0)
        self.daemon = self.serving.enter_context(daemon)
        self.monkeypatch.setenv("GEMMTUNE_URL", str(self.daemon.base_url))
        self.validated_only = self.validated_only if validated_only is None else validated_only

    def post(self, path, body):
        return self.daemon.post(path, json=body).raise_for_status().json()

    def ask(self, stamp=None):
        return from_data(LookupResponse, self.post("/v1/lookup", to_data(request(stamp))))

    def served(self):
        return winners_in(self.ask())

    def exported(self, name):
        return files.decode(self.daemon.get(f"/v1/snapshots/{name}").content, name)

    def choices(self):
        by_rank = {it: self.job.choices(it.site, it.bucket) for it in PROBLEMS}
        assert all(first == second for first, second in by_rank.values())
        return {problem: chosen[0] for problem, chosen in by_rank.items()}

    def promote(self):
        problem, candidate = self.chance.choice(PROBLEMS), self.chance.choice(CANDIDATES)
        winner, before = Winner(problem, TARGET, candidate, next(self.times_us)), self.served()
        if (problem, candidate) in self.blocked:
            with pytest.raises(InputError, match="blocked"):
                self.store.promote(winner)
            return
        self.store.promote(winner)
        assert self.served() == (before if self.validated_only else before | {problem: candidate})

    def block(self):
        """What the job runs, which may be borrowed or a default, or what was once served."""
        known = self.chance.choice([self.chosen, *[*self.snapshots.values()][-3:]]) or self.chosen
        pair = problem, candidate = self.chance.choice([*known.items()])
        before, body = self.ask(), to_data(Block(problem, TARGET, candidate)) | {"reason": "wrong"}
        named = self.post("/v1/blocks", body)["snapshots"]
        assert (self.ask().stamp > before.stamp) == (pair not in self.blocked_by_hand)
        self.blocked_by_hand.add(pair)
        self.blocked.add(pair)
        assert winners_in(before).items() - self.served().items() <= {pair}
        assert {name for name, held in self.snapshots.items() if pair in held.items()} <= {*named}
        for stamp, then in self.by_stamp.items():
            if pair in winners_in(then).items():
                assert pair not in winners_in(self.ask(stamp)).items()

    def validate(self):
        latest = winners_in(looked_up(self.store, request(), validated=False))
        odds = ["passed"] * 7 + ["skipped"] * 2 + ["failed"]
        fates = {problem: self.chance.choice(odds) for problem in PROBLEMS}

        def launch_each(launcher, subjects, timeout_s, stop):
            for winner in (subject.winner for subject in subjects):
                record = {"passed": self.launched, "failed": self.blocked, "skipped": set()}
                record[fates[winner.problem]].add((winner.problem, winner.candidate))
            return [Finding(fates[subject.winner.problem]) for subject in subjects]

        self.monkeypatch.setattr(Launcher, "launch_each", launch_each)
        database = self.store.database
        number = validations.submit(database, CPU, "local", ({"workload": "cp"},), None, "test")
        claimed = validations.claim(database, "test", CPU, only=number)
        runner.run(self.store, claimed, "test", TARGET, Launcher("cpu"), threading.Event())
        assert {it for it in latest.items() if fates[it[0]] == "passed"} <= self.served().items()

    def snapshot(self):
        name = f"v{len(self.snapshots)}"
        if self.chance.random() < 0.3:
            file = self.daemon.get("/v1/snapshot").content
            self.daemon.put(f"/v1/snapshots/{name}", content=file).raise_for_status()
        else:
            self.post("/v1/snapshots", {"name": name})
        pinned = self.exported(name).lookup(request())
        self.snapshots[name] = winners_in(pinned)
        assert (self.snapshots[name], blocks_in(pinned)) == (self.served(), self.blocked)

    def roll_back(self):
        if not self.snapshots:
            return
        snapshot = self.exported(self.chance.choice([*self.snapshots][-5:]))
        assert winners_in(snapshot.lookup(request())) == self.snapshots[snapshot.name]
        sound = [w for w in snapshot.winners if (w.problem, w.candidate) not in self.blocked]
        wanted = winners_in(dataclasses.replace(snapshot, winners=sound).lookup(request()))
        before = self.served()
        undo = self.post(f"/v1/snapshots/{snapshot.name}/rollback", {})["undo"]
        after = self.served()
        if undo:
            self.snapshots[undo] = winners_in(self.exported(undo).lookup(request()))
        assert (self.snapshots[undo] if undo else after) == before
        assert after.keys() <= wanted.keys()
        latest = winners_in(looked_up(self.store, request(), validated=False))
        for problem, candidate in wanted.items():
            if not self.validated_only or (problem, candidate) in self.launched:
                assert after[problem] == candidate
            else:
                assert latest[problem] == candidate
                assert problem in after or problem not in before
        assert not latest.items() & self.blocked

    def change_the_policy(self):
        """As another daemon on the same database does."""
        self.validated_only = not self.validated_only
        self.store.set_policy(validated_only=self.validated_only)

    def restart_the_daemon(self):
        before, policy = self.ask(), self.validated_only
        self.start_daemon(self.chance.choice((None, None, False, True)))
        assert (self.ask() == before) == (self.validated_only == policy)

    def restart_the_job(self):
        torch.use_deterministic_algorithms(self.chance.random() < 0.4)
        self.job.restart()
        self.check_the_job_has_caught_up(winners_too=True)

    def refresh(self):
        assert len(set(self.job.refresh())) == 1
        self.check_the_job_has_caught_up(not torch.are_deterministic_algorithms_enabled())

    def refresh_from_a_lost_database(self):
        Store(empty := f"sqlite:///{self.store.database.path}.empty").close()
        with self.monkeypatch.context() as patch:
            patch.delenv("GEMMTUNE_URL")
            patch.setenv("GEMMTUNE_DB", empty)
            self.job.refresh()

    def check_the_job_has_caught_up(self, winners_too):
        self.chosen, served = self.choices(), self.served()
        assert not self.chosen.items() & self.blocked
        if not winners_too:
            return
        assert served.items() <= self.chosen.items()
        lent = {(problem.site, candidate) for problem, candidate in served.items()}
        for problem, it in self.chosen.items():
            banned = frozenset(candidate for at, candidate in self.blocked if at == problem)
            default = registry.default_candidate(problem.site, problem.bucket, CPU, None, banned)
            assert it == default or (problem.site, it) in lent

    def check(self):
        """The job switches only when told to, and every route obeys the blocks and the policy."""
        assert self.choices() == self.chosen
        now = self.ask()
        assert (now.database, now.stamp) == (self.identity, max([now.stamp, *self.by_stamp]))
        assert self.by_stamp.setdefault(now.stamp, now) == now
        assert self.reader.lookup(request()) == now
        for response in (now, self.ask(self.chance.choice([*self.by_stamp]))):
            assert blocks_in(response) == self.blocked
            assert not winners_in(response).items() & self.blocked
            assert not self.validated_only or winners_in(response).items() <= self.launched


@pytest.mark.parametrize("seed", range(12 if FULL else 2))
def test_the_rules_hold_at_every_step(running, store, monkeypatch, seed):
    for name in ("NETWORK_WAIT_S", "FILE_WAIT_S"):
        monkeypatch.setattr(client, name, 60.0)
    monkeypatch.setattr(Launcher, "run", lambda *arguments: {"ok": True})
    monkeypatch.setattr(maintenance, "POLL_S", 60.0)
    monkeypatch.setattr(defaults, "_interprets_triton", lambda: True)  # on a GPU's host too
    with contextlib.ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, False)
        machine = Machine(seed, running, store, monkeypatch, stack)
        for step in machine.chance.choices([*WEIGHTS], [*WEIGHTS.values()], k=STEPS):
            print(step)  # shown if the test fails
            getattr(machine, step)()
            machine.check()

"""Any history of promotions, blocks, validations, snapshots, rollbacks, restarts and refreshes.

A real daemon serves a job of two simulated ranks. Only the launches of a validation are scripted.
"""

import contextlib
import dataclasses
import itertools
import threading

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gemmtune.core import snapshot as files
from gemmtune.core.errors import InputError
from gemmtune.core.problem import Problem, Site
from gemmtune.core.results import Candidate, Winner
from gemmtune.core.snapshot import Block
from gemmtune.core.target import CPU
from gemmtune.core.wire import LookupRequest, LookupResponse, Query, from_data, to_data
from gemmtune.daemon import upkeep
from gemmtune.daemon.validation import runner
from gemmtune.daemon.validation.launch import Launcher
from gemmtune.db import validations
from gemmtune.db.store import Store
from gemmtune.kernels import registry
from gemmtune.runtime import client
from gemmtune.validate.sites.findings import Finding
from service.jobs import SimulatedJob
from support.sampling import FULL

TARGET, BUCKETS = registry.target_for(CPU), (48, 64)
SPACE = registry.kernel_named("triton.pointer").space(Site("dense", "float32", None, 64, 64), CPU)
CANDIDATES = [Candidate("library.aten", {}), *(Candidate("triton.pointer", c) for c in SPACE[:2])]

places, candidates = st.integers(0, 3), st.sampled_from(CANDIDATES)
_runs = itertools.count()


class Machine(RuleBasedStateMachine):
    def __init__(self, running, store, monkeypatch, folder):
        super().__init__()
        self.running, self.store, self.monkeypatch = running, store, monkeypatch
        self.stack, self.job, self.folder = contextlib.ExitStack(), None, folder
        # Runs share a database, and each has sites of its own.
        self.run = next(_runs)
        self.sites = [Site("dense", "float32", None, 64, 64 * (2 * self.run + k)) for k in (1, 2)]
        self.problems = [Problem(site, bucket) for site in self.sites for bucket in BUCKETS]
        self.blocked, self.launched, self.snapshots, self.by_stamp = set(), set(), {}, {}
        self.times_us = itertools.count(1.0)

    def teardown(self):
        torch.use_deterministic_algorithms(False)
        if self.job:
            self.job.close()
        self.stack.close()

    def request(self, stamp=None):
        return LookupRequest(TARGET, tuple(Query(site, 64) for site in self.sites), False, stamp)

    def post(self, path, body):
        return self.daemon.post(path, json=body).raise_for_status().json()

    def ask(self, stamp=None):
        return from_data(LookupResponse, self.post("/v1/lookup", to_data(self.request(stamp))))

    def by_problem(self, response):
        pairs = zip(self.sites, response.answers, strict=True)
        return {Problem(s, e.bucket): e.candidate for s, answer in pairs for e in answer.winners}

    def served(self):
        return self.by_problem(self.ask())

    def held_in(self, name):
        snapshot = files.decode(self.daemon.get(f"/v1/snapshots/{name}").content, name)
        return self.by_problem(snapshot.lookup(self.request())), snapshot

    def choices(self):
        by_rank = {it: self.job.choices(it.site, it.bucket) for it in self.problems}
        assert all(first == second for first, second in by_rank.values())
        return {problem: chosen[0] for problem, chosen in by_rank.items()}

    def check_the_job_has_caught_up(self, winners_too):
        self.chosen = self.choices()
        assert not self.chosen.items() & self.blocked
        if winners_too:
            assert self.served().items() <= self.chosen.items()
            lent = {(problem.site, it) for problem, it in self.served().items()}
            for problem, it in self.chosen.items():
                banned = frozenset(candidate for at, candidate in self.blocked if at == problem)
                default = registry.default_candidate(
                    problem.site, problem.bucket, CPU, None, banned
                )
                assert it == default or (problem.site, it) in lent

    @initialize(validated_only=st.booleans())
    def start(self, validated_only):
        self.start_daemon(validated_only)
        self.identity, self.job = self.ask().database, SimulatedJob(ranks=2)
        self.check_the_job_has_caught_up(winners_too=True)

    def start_daemon(self, validated_only):
        self.stack.close()
        serving = self.running(validated_only=validated_only, workloads=(), recheck_every_s=0)
        self.daemon = self.stack.enter_context(serving)
        self.monkeypatch.setenv("GEMMTUNE_URL", str(self.daemon.base_url))
        if validated_only is not None:
            self.validated_only = validated_only

    @rule(place=places, candidate=candidates, validate=st.booleans())
    def promote(self, place, candidate, validate):
        problem, before = self.problems[place], self.served()
        winner = Winner(problem, TARGET, candidate, next(self.times_us))
        if (problem, candidate) in self.blocked:
            with pytest.raises(InputError, match="blocked"):
                self.store.promote(winner)
            return
        self.store.promote(winner)
        assert self.served() == (before if self.validated_only else before | {problem: candidate})
        if validate:
            self.validate(None, None)

    @rule(place=places, candidate=st.none() | candidates)
    def block(self, place, candidate):
        problem, before, stamp = self.problems[place], self.served(), self.ask().stamp
        candidate = candidate or self.chosen[problem]  # whatever the job runs there
        body = to_data(Block(problem, TARGET, candidate)) | {"reason": "wrong"}
        named = self.post("/v1/blocks", body)["snapshots"]
        assert (self.ask().stamp > stamp) == ((problem, candidate) not in self.blocked)
        self.blocked.add((problem, candidate))
        assert before.items() - self.served().items() <= {(problem, candidate)}
        assert all(
            n in named for n, held in self.snapshots.items() if held.get(problem) == candidate
        )

    @rule(wrong=st.none() | places, unfit=st.none() | places)
    def validate(self, wrong, unfit):
        latest = self.by_problem(self.store.lookup(self.request(), validated=False))
        fates = {
            self.problems[place]: fate
            for place, fate in ((wrong, "failed"), (unfit, "skipped"))
            if place is not None
        }

        def launch_each(launcher, subjects, timeout_s, stop):
            for winner in (subject.winner for subject in subjects):
                fate = fates.get(winner.problem, "passed")
                record = {"passed": self.launched, "failed": self.blocked}.get(fate, set())
                record.update(
                    [(winner.problem, winner.candidate)] * (winner.problem in self.problems)
                )
                yield Finding(fate)

        self.monkeypatch.setattr(Launcher, "launch_each", lambda *it: [*launch_each(*it)])
        database = self.store.database
        number = validations.submit(database, CPU, "local", ({"workload": "cp"},), None, "test")
        claimed = validations.claim(database, "test", CPU, only=number)
        runner.run(self.store, claimed, "test", TARGET, Launcher("cpu"), threading.Event())
        assert {it for it in latest.items() if it[0] not in fates} <= self.served().items()

    @rule(imported=st.booleans())
    def snapshot(self, imported):
        name = f"{self.run}-{len(self.snapshots)}"
        if imported:
            self.daemon.put(
                f"/v1/snapshots/{name}", content=self.daemon.get("/v1/snapshot").content
            )
        else:
            self.post("/v1/snapshots", {"name": name})
        self.snapshots[name] = self.held_in(name)[0]
        assert self.snapshots[name] == self.served()

    @precondition(lambda self: self.snapshots)
    @rule(data=st.data())
    def roll_back(self, data):
        name = [*self.snapshots][data.draw(st.integers(0, len(self.snapshots) - 1))]
        held, snapshot = self.held_in(name)
        assert held == self.snapshots[name]
        sound = [w for w in snapshot.winners if (w.problem, w.candidate) not in self.blocked]
        wanted = self.by_problem(
            dataclasses.replace(snapshot, winners=sound).lookup(self.request())
        )
        before, undo = self.served(), self.post(f"/v1/snapshots/{name}/rollback", {})["undo"]
        after = self.served()
        if undo:
            self.snapshots[undo] = self.held_in(undo)[0]
        assert (self.snapshots[undo] if undo else after) == before
        assert after.keys() <= wanted.keys()
        for problem, candidate in wanted.items():
            if not self.validated_only or (problem, candidate) in self.launched:
                assert after[problem] == candidate
            elif problem in before:
                assert problem in after

    @rule(validated_only=st.none() | st.booleans())
    def restart_the_daemon(self, validated_only):
        before, policy = self.ask(), self.validated_only
        self.start_daemon(validated_only)
        assert (self.ask() == before) == (self.validated_only == policy)

    @rule(deterministic=st.booleans())
    def restart_the_job(self, deterministic):
        torch.use_deterministic_algorithms(deterministic)
        self.job.restart()
        self.check_the_job_has_caught_up(winners_too=True)

    @rule()
    def refresh(self):
        assert len(set(self.job.refresh())) == 1
        self.check_the_job_has_caught_up(not torch.are_deterministic_algorithms_enabled())

    @rule()
    def refresh_from_a_lost_database(self):
        with self.monkeypatch.context() as patch:
            patch.delenv("GEMMTUNE_URL")
            patch.setenv("GEMMTUNE_DB", f"sqlite:///{self.folder}/empty.db")
            self.job.refresh()

    @invariant()
    def the_job_switches_only_when_it_is_told_to(self):
        assert self.choices() == self.chosen

    @invariant()
    def every_route_obeys_blocks_and_the_policy(self):
        now = self.ask()
        assert now.database == self.identity
        assert now.stamp >= max(self.by_stamp, default=0)
        assert self.by_stamp.setdefault(now.stamp, now) == now
        with Store.open_existing(f"sqlite:///{self.store.database.path}") as reader:
            assert reader.lookup(self.request()) == now
        for stamp in [*self.by_stamp][-1::-3]:
            then = self.ask(stamp)
            pairs = zip(self.sites, then.answers, strict=True)
            told = {(Problem(s, b.bucket), b.candidate) for s, it in pairs for b in it.blocked}
            assert told == self.blocked
            assert not self.by_problem(then).items() & self.blocked
            assert not self.validated_only or self.by_problem(then).items() <= self.launched


def test_the_rules_hold_at_every_step(running, store, monkeypatch, tmp_path):
    for name in ("NETWORK_WAIT_S", "FILE_WAIT_S"):
        monkeypatch.setattr(client, name, 60.0)
    monkeypatch.setattr(Launcher, "run", lambda *arguments: {"ok": True})
    monkeypatch.setattr(upkeep, "POLL_S", 60.0)
    Store(f"sqlite:///{tmp_path}/empty.db").close()
    options = settings(
        max_examples=40 if FULL else 5,
        stateful_step_count=40,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # runs share a database, so a shorter one proves little
        suppress_health_check=list(HealthCheck),
    )
    machine = seed(16)(lambda: Machine(running, store, monkeypatch, tmp_path))
    run_state_machine_as_test(machine, settings=options)

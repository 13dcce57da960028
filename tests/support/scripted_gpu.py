"""The final test on a GPU whose times are given."""

import dataclasses

from gemmtune.core.results import Candidate, Conditions, Winner
from gemmtune.core.target import H100, Target
from gemmtune.search.lab.replay import MemoryStore
from gemmtune.search.measure.worker import Timings
from gemmtune.search.promotion import FinalTest
from gemmtune.search.trials import TrialLog

TARGET = Target(H100, {})
LIBRARY, DEFAULT, OTHER = Candidate("library.aten", {}), *(Candidate(f"{n}.k", {}) for n in "ab")


@dataclasses.dataclass
class ScriptedGpu:
    """A measurer that knows each candidate's time alone, and its slowdown beside a collective.

    A third figure is its time back to back, if that differs. `turns` lists who had one.
    """

    figures: dict
    turns: list = dataclasses.field(default_factory=list)

    def use(self, site, loads):
        self.loads = loads

    def verify(self, candidate, load_index):
        pass

    def time(self, candidates, rounds, round_s):
        samples_us = [[[self.figures[c][0]] * rounds for _ in self.loads] for c in candidates]
        return Timings(samples_us, Conditions())

    def slowdowns(self, candidates, round_s):
        return [[self.figures[candidate][1]] * len(self.loads) for candidate in candidates]

    def sustain(self, candidates, load_index, rounds, launch_s):
        self.turns += list(candidates) * rounds
        return [[self.figures[c][::2][-1]] * rounds for c in candidates]

    def winner(self, task, current=None):
        log = TrialLog(MemoryStore(), task, TARGET, None)
        for candidate, (time_us, *_) in self.figures.items():
            log.add_timings(candidate, "search", [[time_us]] * len(task.loads), Conditions())
        held = current and Winner(task.problem, TARGET, current, 1.0)
        baselines = list(dict.fromkeys([current or LIBRARY, LIBRARY, DEFAULT]))
        times_us = dict(log.times_us)
        untuned = DEFAULT if task.problem.site.ragged else LIBRARY
        test = FinalTest(log, self, times_us, baselines, DEFAULT, held, lambda *_: True, untuned)
        return test.decide()

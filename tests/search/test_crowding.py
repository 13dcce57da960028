"""Defaults and winners beside a collective, and behind a layer's previous kernel."""

import contextlib
import operator
import statistics
from unittest import mock

import numpy as np
import pytest
import torch

from gemmtune.core.problem import Site
from gemmtune.core.results import Candidate, Conditions, Winner
from gemmtune.core.scaling import Scaling
from gemmtune.core.target import H100, Target
from gemmtune.kernels import cuda
from gemmtune.kernels.crowding import HELD_BYTES, HELD_SMS, HELD_THREADS
from gemmtune.kernels.registry import all_kernels, default_candidate, describe_device, kernel_named
from gemmtune.kernels.tl import driver as launcher
from gemmtune.kernels.tl.binary import Binary, compile_entry
from gemmtune.search.lab.replay import MemoryStore
from gemmtune.search.measure import neighbours
from gemmtune.search.measure.timing import time_interleaved
from gemmtune.search.measure.worker import DeviceSession
from gemmtune.search.sampler.space import Space
from gemmtune.search.sampler.study import Reading, Study
from gemmtune.search.sampler.warm_start import still_stands
from gemmtune.search.trials import TrialLog
from gemmtune.workloads.experts import layer_sites
from gemmtune.workloads.inputs import make_operands
from gemmtune.workloads.loads import synthetic_task
from gemmtune.workloads.models import BUILT_IN, Model
from support.driver import PRIMARY, Driver
from support.kernels import TORCH_DEVICE
from support.scripted_gpu import DEFAULT, LIBRARY, OTHER, TARGET, ScriptedGpu

DEVICE = describe_device(TORCH_DEVICE)
SITE = Site("ragged_m", "bfloat16", None, 2048, 2048, groups=64)
TRAINING, DECODE = synthetic_task(SITE, 32768), synthetic_task(SITE, 256)

needs_cute = pytest.mark.skipif(not kernel_named("cute.hopper"), reason="needs the cute extra")
needs_hopper = pytest.mark.skipif(not DEVICE.is_hopper, reason="needs a Hopper GPU")


def winner_of(task, figures, current=None):
    return ScriptedGpu(figures).winner(task, current)


@pytest.mark.parametrize("current", [None, OTHER])
@pytest.mark.parametrize(
    ("task", "other", "expected"),
    [
        (TRAINING, (380.0, 1.68), DEFAULT),
        (TRAINING, (380.0, 1.18), OTHER),
        (TRAINING, (340.0, 1.68), OTHER),  # holding up would cost a lone job too much
        (DECODE, (399.0, 1.4), DEFAULT),
        (DECODE, (380.0, 1.4), OTHER),
    ],
)
def test_a_candidate_that_collapses_wins_only_by_more_than_its_surcharge(
    task, other, expected, current
):
    figures = {LIBRARY: (490.0, 1.7), DEFAULT: (400.0, 1.1), OTHER: other}
    winner = winner_of(task, figures, current)
    assert winner.candidate == expected
    assert winner.candidate == current or winner.time_us == figures[expected][0]


def test_the_library_is_charged_like_any_other():
    assert winner_of(TRAINING, {LIBRARY: (390.0, 1.7), DEFAULT: (400.0, 1.1)}).candidate == DEFAULT


@pytest.mark.parametrize(("time_us", "expected"), [(405, LIBRARY), (385, LIBRARY), (375, DEFAULT)])
def test_a_large_plain_gemm_leaves_cublas_only_for_a_clear_gain_on_the_idle_card(time_us, expected):
    task = synthetic_task(Site("dense", "bfloat16", None, 4096, 4096), 8192)
    assert winner_of(task, {LIBRARY: (400.0, 1.7), DEFAULT: (time_us, 1.1)}).candidate == expected


@pytest.mark.parametrize(("time_us", "expected"), [(39.3, DEFAULT), (38.5, OTHER)])
def test_at_few_rows_a_winner_must_gain_a_microsecond_on_the_default(time_us, expected):
    figures = {LIBRARY: (60.0, 1.0), DEFAULT: (40.0, 1.0), OTHER: (time_us, 1.0)}
    assert winner_of(DECODE, figures).candidate == expected


def deals_its_tiles_out(candidate):
    return candidate.config.get("persistent") is True or candidate.config.get("dynamic") is False


@pytest.mark.parametrize("family", [None, "triton"])
def test_no_default_of_a_training_step_deals_its_tiles_out_beforehand(family):
    model = BUILT_IN["gpt-oss-20b"]
    for name, site in list(layer_sites(model, "bfloat16", backward=True).items())[:7]:
        for tokens in (1024, 4096, 16384):
            default = default_candidate(site, tokens * model.top_k, H100, family)
            assert not deals_its_tiles_out(default), (name, tokens)


@needs_cute
def test_the_search_looks_past_a_faster_schedule_that_collapses():
    space = Space(TRAINING, all_kernels(), H100)
    robust = default_candidate(SITE, 32768, H100)
    static = Candidate(robust.kernel, robust.config | {"dynamic": False})
    study, log = Study(space), TrialLog(MemoryStore(), TRAINING, TARGET, None)
    study.tell(space.row[robust], Reading(400.0))
    study.tell(space.row[static], Reading(390.0, to_leader=0.975))
    assert study.leader == space.row[robust]

    # After an upgrade, only the one that holds up is kept with no search.
    before = Target(H100, {family: {} for family in space.families})
    for candidate, stands in ((robust, True), (static, False)):
        log.add_timings(candidate, "search", [[400.0]], Conditions())
        earlier = Winner(TRAINING.problem, before, candidate, 400.0)
        assert still_stands(earlier, log, space) == stands


@pytest.mark.parametrize(("rows", "is_charged"), [(128 * 116, False), (128 * 128, True)])
def test_one_wave_that_needs_the_held_multiprocessors_is_charged(rows, is_charged):
    site, kernel = Site("dense", "bfloat16", None, 256, 8192), kernel_named("triton.tma")
    wanted = {"block_m": 128, "block_n": 256, "persistent": False, "stages": 4}
    configs = [c for c in kernel.space(site, H100) if wanted.items() <= c.items()]
    forecast = kernel.forecast(site, synthetic_task(site, rows).loads, configs, H100)
    assert np.all((forecast.surcharges > 1.05) == is_charged)


@pytest.mark.gpu
@needs_hopper
def test_the_crowd_holds_its_multiprocessors_throughout(monkeypatch):
    binary = compile_entry(neighbours.HOLD, 90)
    assert 32 * binary.metadata.num_warps == HELD_THREADS
    assert "bar." not in binary.asm["ptx"]
    device, crowd = torch.device("cuda"), neighbours.Crowd(DEVICE)
    assert crowd._hold._config.shared_bytes == HELD_BYTES

    # Each block of this one needs a multiprocessor to itself, and takes 200 us.
    monkeypatch.setattr(launcher, "_LOADED", {})  # it is loaded again, with more shared memory
    whole = neighbours._loaded(neighbours.AWAIT_HOLDERS, DEVICE, DEVICE.shared_bytes)
    state = torch.zeros(3, dtype=torch.int32, device=device)
    calls = [
        lambda blocks=blocks: whole.launch(blocks, (state.data_ptr(), 1, 200_000))
        for blocks in (DEVICE.sms - HELD_SMS, DEVICE.sms - HELD_SMS + 1)
    ]
    fitting, too_many = time_interleaved(calls, 15, device, settings=[crowd.present] * 2)
    assert statistics.median(fitting) < 250 < 400 < statistics.median(too_many)
    assert crowd.misses() == 0


@pytest.mark.gpu
@needs_hopper
def test_a_crowd_that_is_waited_for_leaves_by_itself():
    crowd = neighbours.Crowd(DEVICE)
    with crowd.present():
        torch.cuda.synchronize()
    assert crowd.misses() == 1


@pytest.mark.parametrize("scaling", [None, Scaling(128, 128)])
def test_a_layer_s_gemms_are_timed_behind_the_lead_in_and_only_down_starts_early(scaling):
    session, events = DeviceSession(), []
    session._lead_in = neighbours.LeadIn.__new__(neighbours.LeadIn)
    session._lead_in._program = mock.Mock(launch=lambda *_: events.append("lead-in"))
    session._spec = H100
    sites = layer_sites(Model("", 256, 128, 4, 2), "bfloat16", backward=False, scaling=scaling)
    for site in sites.values():
        session._loads = (load,) = synthetic_task(site, 8).loads
        operands = make_operands(site, load, torch.device("cpu"))
        session._expected = [mock.Mock(site=site, operands=operands)]
        session._launches = {DEFAULT: lambda given, _: events.append(given.settled)}
        ((call, setting, others_us),) = session._spans([DEFAULT])
        with setting():
            call()
        assert others_us == neighbours.LEAD_IN_US
    assert events == ["lead-in", False, "lead-in", True]


def binary_for(entry, arch):
    return Binary("", 32 * entry.variant.warps, 0, 0, 0, [8, 4, 4], [], entry.function.encode())


def test_the_crowd_arrives_on_its_own_stream_and_is_told_to_leave(monkeypatch):
    driver, seen = Driver(), []
    for module in (cuda, launcher):
        monkeypatch.setattr(module, "driver", lambda: driver)
    driver.thread.context = PRIMARY
    main, side, current = mock.Mock(cuda_stream=1), mock.Mock(cuda_stream=2), []
    monkeypatch.setattr(launcher, "_LOADED", {})
    monkeypatch.setattr(neighbours, "binary_for", binary_for)
    monkeypatch.setattr(launcher, "current_raw_stream", lambda _: [main, *current][-1].cuda_stream)

    @contextlib.contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    def launch(config, *_):
        seen.append(operator.attrgetter("stream", "blocks", "threads", "shared_bytes")(config._obj))

    driver.cuLaunchKernelEx, state = launch, torch.zeros(3, dtype=torch.int32)
    stand_ins = {"current_device": lambda: 0, "current_stream": lambda: main, "stream": on}
    with mock.patch.multiple(torch.cuda, Stream=lambda: side, **stand_ins):
        with mock.patch.object(torch, "zeros", return_value=state):
            crowd = neighbours.Crowd(H100)
        with pytest.raises(ZeroDivisionError), crowd.present():
            _ = 1 / int(state[1])  # the turn has not ended, and the timed call fails
    assert seen == [(2, HELD_SMS, HELD_THREADS, HELD_BYTES), (1, 1, 32, 0)]
    assert state.tolist() == [0, 1, 0]
    side.wait_stream.assert_called_once_with(main)
    main.wait_stream.assert_called_once_with(side)

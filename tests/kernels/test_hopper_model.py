"""The model of Hopper must notice the faults that it stands guard against."""

from unittest import mock

import pytest

from gemmtune.kernels.versions import why_no_cute
from support.hopper import kernel as modelled
from support.hopper.memory import ModelFaultError
from support.kernels import fault_of, load_of, site_of

pytestmark = [
    pytest.mark.interpreter,
    pytest.mark.skipif(bool(why_no_cute()), reason="no CuTe DSL"),
]


def relax(instruction):
    return instruction._replace(operands=("7",))


def drop(instruction):
    return instruction._replace(parts=("fence",))


def arrive_at_once(instruction):
    return instruction._replace(parts=("mbarrier", "arrive"), operands=("_", *instruction.operands))


@pytest.mark.parametrize(
    ("text", "change"),
    [
        ("wgmma.wait_group.sync.aligned 1", relax),
        ("cp.async.bulk.wait_group.read", relax),
        ("mbarrier.arrive.shared::cluster", drop),
        ("barrier.cluster.wait", drop),
        ("bar.sync", drop),
    ],
)
def test_a_missing_synchronisation_is_caught(text, change):
    wanted = {"block_m": 256, "block_n": 128, "swap_ab": True, "cluster_n": 2, "dynamic": True}
    assert fault_with(text, change, site_of("ragged_m", k=520, groups=2), wanted)


def test_a_gatherer_that_arrives_before_its_copies_is_caught():
    site = site_of("ragged_m", k=520, groups=2, top_k=2)
    wanted = {"block_m": 128, "block_n": 256, "gather": True}
    assert fault_with("cp.async.mbarrier.arrive", arrive_at_once, site, wanted)


def fault_with(text, change, site, wanted):
    kernel = modelled.ModelledCuteKernel()
    space = kernel.space(site, modelled.SMALL_HOPPER)
    config = next(config for config in space if wanted.items() <= config.items())
    program = modelled.program_of(modelled.variant_for(site, config))
    broken = [change(i) if text in i.text else i for i in program.instructions]
    assert broken != program.instructions
    with mock.patch.object(
        modelled, "program_of", return_value=program._replace(instructions=broken)
    ):
        try:
            return fault_of(kernel, site, config, load_of(site, [250, 3]))
        except ModelFaultError as error:
            return error

import pytest

from gemmtune.bench.floor import MeasuredRates
from gemmtune.bench.llama import CONFIG, LlamaCase, cases
from gemmtune.bench.measure import measure
from support.kernels import TORCH_DEVICE

SMALL = CONFIG | {
    "hidden_size": 256,
    "intermediate_size": 896,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 1000,
}


def test_the_floor_counts_every_linear_layer_three_times():
    (case,) = cases()
    assert case.work()[0] == 6 * 8192 * (2 * 218_103_808 + 32_000 * 4096)


@pytest.mark.gpu
def test_a_step_is_tuned_on_its_own_sites_and_held_to_eagers_error():
    case = LlamaCase("small", SMALL, (4, 48))
    assert sum(task.problem.site.b_pair == "n" for task in case.tasks()) == 1
    measured = measure(case, TORCH_DEVICE, ["compiled"], MeasuredRates(790e6, 4.3e6))
    assert (measured.errors, list(measured.times_us)) == ({}, ["gemmtune", "compiled"])
    race = case.race(TORCH_DEVICE, [])
    result = race.contenders["gemmtune"]()
    result[-1] = result[-1] * 1.02
    assert "the gradient of lm_head.weight" in race.fault("gemmtune", result)

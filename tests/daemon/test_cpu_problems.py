import pytest

from gemmtune.daemon.cpu_problems import is_small, shrink, shrink_all
from gemmtune.workloads.models import BUILT_IN
from gemmtune.workloads.sources import PlanOptions, plan


@pytest.mark.parametrize("model", BUILT_IN)
def test_every_task_shrinks_once_and_keeps_its_kind(model):
    for task in plan(model, PlanOptions((1, 16, 4096), backward=True)):
        small = shrink(task)
        assert not is_small(task.problem)
        assert is_small(small.problem)
        assert shrink(small) is small
        for name in ("form", "dtype", "a_major", "b_major", "aligned"):
            assert getattr(small.problem.site, name) == getattr(task.problem.site, name)


def test_decode_stays_apart_from_training_and_repeats_merge():
    tasks = shrink_all(plan("qwen3-30b", PlanOptions((16, 4096, 8192))))
    assert [task.loads[0].rows for task in tasks] == [8, 8, 8, 128, 128, 128]

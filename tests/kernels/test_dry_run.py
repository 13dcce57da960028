"""Listing a pass's launches: what is listed, where its temporaries lie, and what is refused."""

import pytest
import torch

from gemmtune.kernels import launch_list
from gemmtune.kernels.dry_run import listed
from gemmtune.kernels.launch_list import NotListableError, listing

ELSEWHERE = torch.ones(4)


def launched(*arguments):
    listing.get().launches.append((lambda *_: None, 1, [*arguments]))


def test_temporaries_share_memory_only_once_one_is_freed(monkeypatch):
    seen = []

    def run(inputs):
        (x,) = inputs
        first, second = x.new_empty(1000), x.new_empty(10)
        tail = first[100:]
        del first
        addresses = [x[1:].data_ptr(), tail.data_ptr(), second.data_ptr() + 4]
        third = x.new_empty(10)  # the view has kept the first
        del tail
        fourth, out = x.new_empty(500), x.new_empty(3)
        addresses += [third.data_ptr(), fourth.data_ptr(), out.data_ptr()]
        listing.get().launches.append((lambda *call: seen.append(call), 7, [*addresses, 5, 0.5]))
        return [out, x]

    launches, _ = listed(run, [torch.ones(4)])
    assert launches.layouts == [((3,), (1,), torch.float32), ((5120,), (1,), torch.uint8)]
    x, (out, workspace) = torch.ones(4), (made := [torch.ones(3), torch.ones(1)])
    monkeypatch.setattr(launch_list, "empty_on_current_gpu", lambda *_: made.pop(0))
    assert [*map(id, launches.run([x], [x.data_ptr()]))] == [id(out), id(x)]
    temporaries = [workspace.data_ptr() + offset for offset in (400, 4100, 4608, 0)]
    assert seen == [(7, [x.data_ptr() + 4, *temporaries, out.data_ptr(), 5, 0.5])]


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda x: x.new_empty(4).zero_(), "calls torch's zero_"),
        (lambda x: torch.empty(4, device="meta"), "calls torch's empty"),
        (lambda x: x.tolist(), "calls torch's tolist"),
        (lambda x: x[::2].contiguous(), "a copy"),
        (lambda x: ELSEWHERE.data_ptr(), "from elsewhere"),
        (lambda x: launched(1 << 40) or x, "may be an address"),
        (lambda x: x.data_ptr() % 128, "modulo 128"),
        (lambda x: x.data_ptr() == x.data_ptr(), "compares addresses"),
        (lambda x: x.new_empty(4)[1:], "returns a view"),
    ],
)
def test_what_a_list_would_miss_is_refused(run, cause):
    with pytest.raises(NotListableError, match=cause):
        listed(lambda inputs: [run(*inputs)], [torch.ones(4)])
    assert listing.get() is None


def test_nothing_is_listed_where_torch_would_not_show_its_calls():
    with torch._C.DisableTorchFunction(), pytest.raises(NotListableError, match="switched off"):
        listed(lambda inputs: inputs, [torch.ones(4)])


def test_a_stand_in_has_its_tensors_device_and_alignment():
    def run(inputs):
        (x,) = inputs
        assert (x.device.type, x.data_ptr() & 15, x[1:].data_ptr() % 16) == ("cpu", 4, 8)
        return inputs

    x = torch.ones(4)[1:]
    (result,) = listed(run, [x])[0].run([x], [x.data_ptr()])
    assert result is x


def test_any_number_reaches_its_kernel_as_it_was_given():
    seen, numbers = [], [-1, True, -0.0, float("inf"), float("nan")]

    def run(inputs):
        listing.get().launches.append((lambda _, given: seen.extend(given), 1, numbers))
        return inputs

    listed(run, [x := torch.ones(4)])[0].run([x], [x.data_ptr()])
    assert repr(seen) == "[-1, 1, -0.0, inf, nan]"

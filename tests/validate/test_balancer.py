import itertools
import random

import numpy as np
import pytest
import torch

from gemmtune.core.errors import InputError
from gemmtune.torch_compat.distributed import balancer_indices
from gemmtune.validate import PerDocumentBalancer
from gemmtune.validate.cp import layouts
from gemmtune.validate.specs import BALANCERS

OLD_TORCH = torch.__version__.startswith("2.11")


def held(docs, world):
    return PerDocumentBalancer(docs, world).order().view(world, -1).tolist()


def work(docs, world):
    cost = [place + 1 for length in docs for place in range(length)]
    return [sum(cost[token] for token in tokens) for tokens in held(docs, world)]


@pytest.mark.parametrize(
    ("docs", "each", "first"),
    [([4, 12], 44, [0, 3, 4, 5, 6, 13, 14, 15]), ([4, 8, 4], 28, [0, 3, 4, 5, 10, 11, 12, 15])],
)
def test_known_layouts(docs, each, first):
    assert work(docs, 2) == [each, each]
    assert held(docs, 2)[0] == first


@pytest.mark.parametrize("world", [1, 2, 3, 4, 8])
def test_divisible_lengths_are_exactly_even(world):
    rng = random.Random(world)
    for _ in range(50):
        docs = [2 * world * rng.randint(1, 20) for _ in range(rng.randint(1, 6))]
        assert len(set(work(docs, world))) == 1, docs


@pytest.mark.parametrize("world", [2, 3, 4, 8])
def test_any_lengths_get_equal_tokens_and_nearly_even_work(world):
    rng = random.Random(world)
    for _ in range(200):
        docs = [rng.randint(1, rng.choice([3, 20, 700])) for _ in range(rng.randint(1, 30))]
        docs[-1] += -sum(docs) % world
        assert sorted(itertools.chain(*held(docs, world))) == list(range(sum(docs)))
        assert max(work(docs, world)) - min(work(docs, world)) < 2 * world, docs


def test_restoring_inverts_each_sequence_of_a_batch():
    balancer = PerDocumentBalancer([[4, 12], [5, 1, 10]], 2)
    order, restore = balancer_indices(balancer), balancer_indices(balancer, restore=True)
    assert order[1].tolist() == list(itertools.chain(*held([5, 1, 10], 2)))
    assert order.gather(1, restore).tolist() == [list(range(16))] * 2


@pytest.mark.parametrize(
    "lengths",
    [(4, 12), [[4, 12]], torch.tensor([4, 12]), torch.tensor([[4, 12]]), np.array([4, 12])],
)
def test_lengths_come_in_any_container(lengths):
    assert PerDocumentBalancer(lengths, 2).order().view(2, -1).tolist() == held([4, 12], 2)


@pytest.mark.parametrize(
    ("lengths", "world", "cause"),
    [
        ([], 2, "no documents"),
        ([[4], []], 2, "no documents"),
        ([4, 0], 2, "document 2 is 0"),
        ([8, -4], 2, "document 2 is -4"),
        ([2.5, 1.5], 2, "document 1 is 2.5"),
        ([4, 11], 2, "15 tokens cannot be split evenly over 2 ranks: .* length 1"),
        ([[4], [8]], 2, "4 and 8 tokens"),
        ([4], 0, "world_size is 0"),
    ],
)
def test_bad_input(lengths, world, cause):
    with pytest.raises(InputError, match=cause):
        PerDocumentBalancer(lengths, world)


def test_torchs_own_layout_is_flagged_only_where_it_is_wrong():
    found = layouts.layout_of("torch-per-document", (4, 12), 2).work_per_rank
    assert found == (26, 62) if OLD_TORCH else found in [(26, 62), (44, 44)]
    assert bool(layouts.torch_layout_warning()) == (found == (26, 62))


@pytest.mark.parametrize("docs", [(64, 600, 104), (1, 700, 325), (768,)])
@pytest.mark.parametrize("name", BALANCERS)
def test_work_and_blocks_are_those_of_the_dense_mask(name, docs):
    layout = layouts.layout_of(name, docs, 2)
    assert bool(layout.unavailable) == (sum(docs) == 1026 and name not in ("per-document", "none"))
    if layout.unavailable:
        return
    order = balancer_indices(layouts.make_balancer(name, docs, 2))[0]
    mask = torch.block_diag(*(torch.ones(n, n).tril() for n in docs))[order][:, order]
    shards = mask.chunk(2)
    assert layout.work_per_rank == tuple(int(shard.sum()) for shard in shards)
    blocks = [torch.nn.functional.max_pool2d(s[None], 128, ceil_mode=True) for s in shards]
    assert layout.blocks_per_rank == tuple(int(used.sum()) for used in blocks)


@pytest.mark.parametrize(
    ("docs", "best"),
    [
        ((4, 12), {"per-document"}),
        ((1024, 7168), {"per-document"}),
        ((192,) * 16, {"none", "head-tail", "round-robin"}),
    ],
)
def test_the_recommendation_follows_the_documents(docs, best):
    assert layouts.recommend([layouts.layout_of(name, docs, 2) for name in BALANCERS])[0] in best

"""The function that both plugins call, on a GPU: in CUDA graphs, on two streams, and its memory."""

import pytest
import torch

from gemmtune.bench.rows import row_fault
from gemmtune.bench.serving_cases import TRAFFIC_TOKENS, ranks_of, traffic_of
from gemmtune.integrations.serving.layer import run_experts
from gemmtune.runtime import winners
from gemmtune.workloads.engines import VLLM_CAPTURE_SIZES

pytestmark = pytest.mark.hopper

GPU = torch.device("cuda", 0)
SLACK_BYTES = 24 << 20  # two small segments of the allocator, and a medium one


@pytest.fixture(scope="module", params=ranks_of("qwen3-235b"), ids=lambda rank: rank.name)
def rank(request):
    yield request.param
    traffic_of.cache_clear()


class Runner:
    """Static buffers, and a graph for each size in one pool, as an engine has them."""

    def __init__(self, rank, sizes, layers=1, local_ids=False):
        self.rank, self.traffic = rank, traffic_of(rank, GPU)
        experts, self.routing = self.traffic.experts, self.traffic.ids
        if local_ids and experts.expert_map is not None:  # as SGLang's dispatcher leaves them
            self.routing = experts.expert_map[self.routing]
            experts = experts._replace(expert_map=None)
        self.experts, self.layers, self.stream = experts, layers, torch.cuda.Stream()
        given = self.traffic.x, self.routing, self.traffic.weights, self.traffic.x
        self.buffers = [torch.zeros_like(tensor[: max(sizes)]) for tensor in given]
        self.graphs, pool = {}, torch.cuda.graph_pool_handle()
        for tokens in sorted(sizes, reverse=True):
            self.run(tokens)
            self.graphs[tokens] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graphs[tokens], pool):
                self.run(tokens)

    def run(self, tokens):
        for _ in range(self.layers):
            run_experts(self.experts, *(buffer[:tokens] for buffer in self.buffers))

    def fill(self, tokens, padding=0):
        """Put new tokens in the buffers, the last few as padding, and return their result."""
        chosen = torch.randperm(TRAFFIC_TOKENS, device=GPU)[:tokens]
        x, ids, weights, out = (buffer[:tokens] for buffer in self.buffers)
        x.copy_(self.traffic.x[chosen])
        ids.copy_(self.routing[chosen])
        weights.copy_(self.traffic.weights[chosen])
        exact, rest = self.traffic.exact[chosen], slice(tokens - padding, None)
        out[:], x[rest], ids[rest], exact[rest] = torch.nan, torch.nan, -1, 0
        return exact

    def fault(self, exact):
        return row_fault(self.buffers[-1][: len(exact)], exact, self.rank.tolerance)


@pytest.mark.parametrize("local_ids", [False, True], ids=["as vLLM", "as SGLang"])
def test_each_capture_size_follows_new_routings(rank, local_ids):
    torch.manual_seed(0)
    runner = Runner(rank, VLLM_CAPTURE_SIZES, local_ids=local_ids)
    for share in (0, 0.3, 1, 0):
        for tokens in VLLM_CAPTURE_SIZES:
            exact = runner.fill(tokens, padding=int(share * tokens))
            runner.graphs[tokens].replay()
            assert runner.fault(exact) is None, f"{tokens} tokens, {share:.0%} of them padding"


@pytest.mark.parametrize("replayed", [False, True], ids=["eagerly", "replayed"])
def test_two_streams_run_at_once(rank, replayed):
    torch.manual_seed(0)
    sizes = 1, 8, 64, 512
    runners = [Runner(rank, sizes, layers=4) for _ in range(2)]
    for pair in [(tokens, other) for tokens in sizes for other in sizes]:
        exact = [runner.fill(tokens) for runner, tokens in zip(runners, pair, strict=True)]
        torch.cuda._sleep(5_000_000)  # so that both streams' work is queued before either starts
        for runner, tokens in zip(runners, pair, strict=True):
            runner.stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(runner.stream):
                runner.graphs[tokens].replay() if replayed else runner.run(tokens)
        torch.cuda.synchronize()
        assert list(map(Runner.fault, runners, exact)) == [None, None], f"{pair} tokens"


def test_memory_grows_with_neither_the_layers_nor_the_graphs(rank, monkeypatch, tmp_path):
    def held(sizes, layers):
        """The bytes in use and in the graphs' pool, which the largest size is captured in first."""
        runner = Runner(rank, sizes, layers)
        runner.graphs[512].replay()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    monkeypatch.setenv("GEMMTUNE_RECORD", str(tmp_path / "sites.json"))
    winners.clear()  # so that the calls are sampled
    held([512], 1)  # what is made once
    allocated, reserved = held([512], 2)
    for sizes, layers in ([512], 60), (VLLM_CAPTURE_SIZES, 2):
        now_allocated, now_reserved = held(sizes, layers)
        assert now_allocated == allocated
        assert now_reserved <= reserved + SLACK_BYTES
    winners.clear()

"""A compiled MoE starts cold, is tuned by a daemon on its own GPU, and speeds up as it trains.

    python examples/closed_loop.py

This process plays one of four expert-parallel ranks of Qwen3-235B, which has no pretuned winners.
It keeps the tokens that are routed to its experts, so its row count depends on the data. With no
GPU the same loop runs on a tiny model, where nothing beats the library.
"""

import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time

import httpx
import torch
import torch.nn.functional as F

import gemmtune

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
TOKENS, HIDDEN, INNER, TOP_K = (4096, 4096, 1536, 8) if ON_GPU else (72, 64, 32, 2)
EXPERTS, LOCAL_EXPERTS = (128, 32) if ON_GPU else (8, 4)
SITES = 6  # two products, and two gradients of each
ROUNDS = 40 if ON_GPU else 2
PATIENCE_S = 300


def moe(x, ids, gates, gate_up, down):
    """Compute this rank's share of the layer's output. The rank holds the first experts."""
    experts, order = ids.flatten().sort()
    local = torch.arange(LOCAL_EXPERTS, device=x.device)
    offs = torch.searchsorted(experts, local, right=True, out_int32=True)
    rows = offs[-1].item()  # the compiler cannot know it
    torch._check(rows >= 0)
    torch._check(rows <= order.shape[0])
    slots = order[:rows]
    gate, up = torch._grouped_mm(x[slots // TOP_K], gate_up.mT, offs).chunk(2, dim=1)
    out = torch._grouped_mm(F.silu(gate) * up, down.mT, offs).float() * gates.flatten()[slots, None]
    return torch.zeros_like(x, dtype=torch.float32).index_add(0, slots // TOP_K, out)


def training(forward):
    """Make a training step that returns the gradients of the tokens and of both weights."""

    def step(x, ids, gates, gate_up, down, gradient):
        out = forward(x, ids, gates, gate_up, down)
        return torch.autograd.grad(out, (x, gate_up, down), gradient)

    return step


def make_batches(count=8):
    """Make batches with the same weights and skew, and a different routing each."""
    torch.manual_seed(0)
    popularity = (0.7 * torch.randn(EXPERTS)).exp().expand(TOKENS, -1)
    routes = [torch.multinomial(popularity, TOP_K).to(DEVICE) for _ in range(count)]
    with torch.device(DEVICE):
        gate_up = torch.randn(LOCAL_EXPERTS, 2 * INNER, HIDDEN).bfloat16() / HIDDEN**0.5
        down = torch.randn(LOCAL_EXPERTS, HIDDEN, INNER).bfloat16() / INNER**0.5
        x, gates = torch.randn(TOKENS, HIDDEN).bfloat16(), torch.rand(TOKENS, TOP_K)
        gradient = torch.randn(TOKENS, HIDDEN)
    for leaf in (x, gate_up, down):
        leaf.requires_grad_()
    return [(x, ids, gates, gate_up, down, gradient) for ids in routes]


@contextlib.contextmanager
def daemon():
    """Start a daemon, and yield a function that reads its API. A real one outlives the job."""
    command = [sys.executable, "-m", "gemmtune", "serve", "--port", "0", "--share-gpu", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        try:
            os.environ["GEMMTUNE_URL"] = url = json.loads(child.stdout.readline())["url"]
            with httpx.Client(base_url=url, timeout=30, trust_env=False) as api:
                yield lambda path: api.get(f"/v1/{path}").raise_for_status().json()
        finally:
            child.terminate()


def step_us(step, batches):
    """Time a step by the wall clock, so that the host's share counts."""
    wait = torch.cuda.synchronize if ON_GPU else lambda: None
    step(*batches[-1])
    wait()
    start_s = time.perf_counter()
    for batch in batches:
        step(*batch)
    wait()
    return 1e6 * (time.perf_counter() - start_s) / len(batches)


def report(phase, steps, batches):
    """Print the times, and return Inductor's over ours. Steps take turns, so drift cancels."""
    rounds = [
        {name: step_us(steps[name], batches) for name in random.sample(list(steps), len(steps))}
        for _ in range(ROUNDS)
    ]
    listed = ", ".join(f"{name} {statistics.median(r[name] for r in rounds):.0f}" for name in steps)
    lead = statistics.median(r["inductor"] / r["gemmtune"] for r in rounds)
    verdict = f", {lead:.3f}x Inductor's speed" if ON_GPU else ""
    print(f"{phase + ':':9} {listed} us a step{verdict}", flush=True)
    return lead


def run_until_tuned(step, batches, get):
    """Train until all is tuned. Return each problem's last result, and the count of switches."""
    deadline, switches = time.monotonic() + PATIENCE_S, 0
    while time.monotonic() < deadline:
        for batch in batches:
            step(*batch)
            switches += gemmtune.refresh()
        time.sleep(0.5)  # a real job does other work, and its GPU is not always busy
        jobs = reversed(get("jobs")["jobs"])
        results = [result for job in jobs for result in get(f"jobs/{job['id']}")["results"]]
        latest = list({result["key"]: result for result in results}.values())
        if len(latest) >= SITES and all(
            result["state"] not in ("queued", "running")
            and result["task"]["loads"][0]["origin"] == "observed"
            for result in latest
        ):
            switches += gemmtune.refresh(wait=True)
            return latest, switches
    sys.exit(f"the daemon did not finish in {PATIENCE_S} s")


def rows_and_skew(sizes):
    """Return a load's rows, and its skew: the largest expert's rows over the mean."""
    return sum(sizes), max(sizes) / statistics.mean(sizes)


def show(results, batches):
    """Print what was tuned beside the truth, and say whether they agree."""
    counts = (ids.flatten().bincount(minlength=EXPERTS) for _, ids, *_ in batches)
    true_rows, true_skews = zip(
        *(rows_and_skew(c[:LOCAL_EXPERTS].tolist()) for c in counts), strict=True
    )
    print(
        f"true:     {min(true_rows)} to {max(true_rows)} rows, "
        f"skew {min(true_skews):.2f} to {max(true_skews):.2f}"
    )
    agree = True
    for result in results:
        site, winner = result["task"]["problem"]["site"], result["winner"]
        rows, skew = rows_and_skew(result["task"]["loads"][0]["sizes"])
        outcome = winner["candidate"]["kernel"] if winner else f"failed: {result['error']}"
        shape = "x".join(str(site[axis] or "*") for axis in "mnk")
        print(f"tuned on: {rows} rows, skew {skew:.2f} ({shape}): {outcome}")
        agree &= bool(winner) and rows in true_rows and skew in true_skews
    return agree


def main():
    start_s, batches = time.monotonic(), make_batches()
    steps = {
        "gemmtune": training(torch.compile(moe, backend="gemmtune", fullgraph=True)),
        "inductor": training(torch.compile(moe, fullgraph=True)),
        "eager": training(moe),
    }
    gemmtune.refresh()  # from now on, winners change only where this is called
    *_, expected = [step(*batches[0]) for step in steps.values()]
    with torch.compiler.set_stance("fail_on_recompile"):
        cold = report("cold", steps, batches)  # first, or the daemon's work would slow it
        with daemon() as get:
            results, switches = run_until_tuned(steps["gemmtune"], batches, get)
            agree = show(results, batches)
            tuned = report("tuned", steps, batches)
            pairs = zip(steps["gemmtune"](*batches[0]), expected, strict=True)
            error = max(float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs)
    print("speed-up:", f"{tuned / cold:.3f}x over the cold step" if ON_GPU else "needs a GPU")
    print(
        f"{switches} switches and no recompile in {time.monotonic() - start_s:.0f} s, "
        f"and {error:.1e} from eager's gradients"
    )
    return 0 if agree and switches and error < 0.02 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # so that no earlier winner is found
        os.environ.update(GEMMTUNE_DB=f"sqlite:///{folder}/winners.db")
        os.environ.update(GEMMTUNE_URL="", GEMMTUNE_SNAPSHOT="")
        sys.exit(main())

"""What one site runs at every row count, and making those kernels ready to launch."""

from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from gemmtune.core.buckets import bucket_of
from gemmtune.core.cpus import cpus_of_this_rank
from gemmtune.core.errors import UnsupportedError, first_line
from gemmtune.core.problem import MAX_SIZE, Site
from gemmtune.core.results import Candidate
from gemmtune.core.target import Device
from gemmtune.core.wire import Entry
from gemmtune.kernels import registry
from gemmtune.kernels.contract import Kernel, Launch
from gemmtune.runtime import ahead
from gemmtune.runtime.devices import loading_on, model_of

# A winner also serves buckets up to this many times larger or smaller. Further off, the default,
# which knows the row count, is the better guess, and a split-K workspace stays near its tuned size.
REACH = 2
MAX_COMPILERS = 8

BUCKETS = sorted({bucket_of(size << shift) for size in (1, 3) for shift in range(31)})
BUCKETS = [bucket for bucket in BUCKETS if bucket <= MAX_SIZE]

Winners = Mapping[int, Candidate]  # by bucket


def valid_winners(
    site: Site, device: Device, entries: Iterable[Entry], complain: Callable[[str], None]
) -> dict[int, Candidate]:
    """The entries that may run here. They come from outside, so nothing in them is trusted."""
    winners = {}
    for entry in entries:
        candidate = entry.candidate
        kernel = registry.kernel_named(candidate.kernel)
        if entry.bucket in BUCKETS and kernel and kernel.accepts(site, candidate.config, device):
            winners[entry.bucket] = candidate
        else:
            complain(f"winners for {site.describe()} are outside their kernel's space")
    return winners


def choose(
    site: Site, bucket: int, device: Device, family: str | None, winners: Winners
) -> tuple[Candidate, bool]:
    """The bucket's candidate, and whether it is a winner."""
    family = family or registry.preferred_family(site, device)
    near = [
        (max(tuned / bucket, bucket / tuned), -tuned)
        for tuned, candidate in winners.items()
        if family in (None, candidate.family)
    ]
    if near and min(near)[0] <= REACH:
        return winners[-min(near)[1]], True
    return registry.default_candidate(site, bucket, device, family), False


def candidates_for(
    site: Site, device: Device, family: str | None, winners: Winners
) -> list[Candidate]:
    """What the site's menu will load. Triton itself loads a user's kernel."""
    if site.call:
        return []
    return list(dict.fromkeys(choose(site, b, device, family, winners)[0] for b in BUCKETS))


@dataclass(frozen=True)
class Menu:
    """A site's choice for every bucket, loaded on one device. No later call waits for a compile."""

    choices: dict[int, tuple[Candidate, bool]]
    launches: dict[Candidate, Launch | Exception]

    def launch(self, bucket: int) -> Launch:
        launch = self.launches[self.choices[bucket][0]]
        if isinstance(launch, Exception):
            raise launch.with_traceback(None)
        return launch


def load_menu(
    site: Site,
    device: torch.device,
    family: str | None,
    winners: Winners,
    complain: Callable[[str], None],
    earlier: Menu | None = None,
) -> Menu:
    """What does not load is passed over. If nothing is left, the call that needs it fails."""
    model = model_of(device)
    launches = dict(earlier.launches) if earlier else {}
    while True:
        choices = {bucket: choose(site, bucket, model, family, winners) for bucket in BUCKETS}
        launches |= _load(site, device, {c for c, _ in choices.values() if c not in launches})
        broken = {c: e for c in winners.values() if isinstance(e := launches.get(c), Exception)}
        if not broken:
            menu = Menu(choices, launches)
            return menu if family else _with_stand_ins(menu, site, device, complain)
        cause = first_line(next(iter(broken.values())))
        complain(f"winners for {site.describe()} do not load ({cause})")
        winners = {bucket: c for bucket, c in winners.items() if c not in broken}


def _with_stand_ins(
    menu: Menu, site: Site, device: torch.device, complain: Callable[[str], None]
) -> Menu:
    """Triton's defaults stand in for others that do not load, and the library for Triton's."""
    for family in ("triton", "library"):
        failed = {
            c: e for c, _ in menu.choices.values() if isinstance(e := menu.launches[c], Exception)
        }
        buckets = [b for b, (c, _) in menu.choices.items() if c in failed and c.family != family]
        try:
            others = {
                b: registry.default_candidate(site, b, model_of(device), family) for b in buckets
            }
        except UnsupportedError:
            continue
        if others:
            cause = "; ".join(dict.fromkeys(map(first_line, failed.values())))
            complain(f"kernels for {site.describe()} do not load ({cause})")
            launches = _load(site, device, set(others.values()) - menu.launches.keys())
            choices = {bucket: (candidate, False) for bucket, candidate in others.items()}
            menu = Menu(menu.choices | choices, menu.launches | launches)
    return menu


def _load(
    site: Site, device: torch.device, candidates: Collection[Candidate]
) -> dict[Candidate, Launch | Exception]:
    model = model_of(device)
    failures: dict[Candidate, BaseException | None] = {}
    ahead.wait_for(site, candidates, model)
    if model.is_gpu and len(candidates) > 1:
        workers = min(MAX_COMPILERS, cpus_of_this_rank())
        with ThreadPoolExecutor(workers, "gemmtune-compile") as pool:
            jobs = {c: pool.submit(_kernel(c).compile, site, c.config, model) for c in candidates}
        failures = {candidate: job.exception() for candidate, job in jobs.items()}
    launches: dict[Candidate, Launch | Exception] = {}
    needs_cublas = not site.ragged and any(c.family == "library" for c in candidates)
    with loading_on(device, needs_cublas):
        for candidate in candidates:
            try:
                if failure := failures.get(candidate):
                    raise failure
                launches[candidate] = _kernel(candidate).load(site, candidate.config, model)
                ahead.note_compiled(site, candidate, model)
            except Exception as error:
                launches[candidate] = error
    return launches


def _kernel(candidate: Candidate) -> Kernel:
    kernel = registry.kernel_named(candidate.kernel)
    assert kernel is not None
    return kernel

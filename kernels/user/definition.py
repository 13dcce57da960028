"""A user's kernel with what its decorator says: configs, pruning, hooks and the reference."""

import copy
import inspect
import itertools
import linecache
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from gemmtune.core.errors import InputError
from gemmtune.core.results import Candidate
from gemmtune.core.user_call import FAMILY, UserCall
from gemmtune.kernels.user import source
from gemmtune.kernels.user.access import Access, access_of

NAME = f"{FAMILY}.triton"
MAX_CONFIGS = 20_000

_CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_PRUNERS = ("early_config_prune", "perf_model", "top_k")

Arguments = dict[str, Any]  # by name
TritonConfig = Any

_numbers = itertools.count()
_defined: weakref.WeakValueDictionary[int, "Definition"] = weakref.WeakValueDictionary()


@dataclass(eq=False)
class Definition:
    """A decorated kernel and its options.

    `fn` is the jitted function, or the heuristics over it.
    """

    fn: Any
    listed: Sequence[TritonConfig]
    key: Sequence[str]
    pruners: Mapping[str, Any]
    reset_to_zero: Sequence[str]
    restore_value: Sequence[str]
    pre_hook: Callable[..., object] | None
    post_hook: Callable[..., object] | None
    space: Mapping[str, Sequence[Any]] | None
    reference: Callable[[Arguments], Mapping[str, Any]] | None
    inputs: Callable[[Arguments], Mapping[str, Any]] | None
    tolerance: float | None
    number: int = field(init=False, default_factory=_numbers.__next__)

    def __post_init__(self) -> None:
        function = source.python_function(self.fn)
        if function is None or not source.is_jitted(self.fn):
            raise InputError("gemmtune.autotune takes a Triton kernel: put it above @triton.jit")
        self.function, self.name = function, function.__name__
        self.arg_names: list[str] = list(self.fn.arg_names)
        parameters = inspect.signature(function).parameters
        self.constexprs = {n for n, p in parameters.items() if "constexpr" in str(p.annotation)}
        self._check()
        self.configs = self._all_configs()
        self._made: dict[Candidate, TritonConfig] = {}
        # Read now, so that a later edit of the file cannot pass for what is running.
        linecache.checkcache(function.__code__.co_filename)
        linecache.getlines(function.__code__.co_filename, function.__globals__)
        _defined[self.number] = self

    @cached_property
    def source(self) -> str:
        """The kernel's digest. It is lazy, since helpers may be defined after the kernel."""
        configs = [(c.config, config.pre_hook) for c, config in self.candidates.items()]
        hooks = self.pre_hook, self.post_hook, self.reference, self.inputs
        names = [sorted(names) for names in (self.key, self.reset_to_zero, self.restore_value)]
        pruners = [self.pruners.get(name) for name in _PRUNERS]
        return source.digest(self.fn, configs, hooks, names, pruners, self.tolerance)

    @cached_property
    def access(self) -> Access:
        """The arguments that the kernel, or the resets around it, may read and write."""
        kernel = self.fn
        while not inspect.isfunction(kernel.fn):
            kernel = kernel.fn
        found = access_of(kernel)
        written = {*found.written, *self.reset_to_zero, *self.restore_value}
        return replace(found, written=written)

    def stores_elsewhere(self, tensors: Collection[str]) -> bool:
        """Whether a store may go outside these arguments, as one through a table of addresses does.

        `tensors` names the arguments that hold a tensor, or `None` in the place of one.
        """
        parameters = inspect.signature(self.function).parameters
        known = {*tensors, *(name for name, each in parameters.items() if each.default is None)}
        return any(known.isdisjoint(names) for names in self.access.addresses)

    @cached_property
    def candidates(self) -> dict[Candidate, TritonConfig]:
        """Each of Triton's configs, by the candidate that it is stored as."""
        found: dict[Candidate, TritonConfig] = {}
        for config in self.configs:
            found.setdefault(self.candidate_of(config), config)
        return found

    @cached_property
    def settings(self) -> set[str]:
        """The names that configs and heuristics give values to."""
        names = {name for config in self.configs for name in config.all_kwargs()}
        names |= set(self.space or ())
        kernel = self.fn
        while not inspect.isfunction(kernel):
            names |= getattr(kernel, "values", {}).keys()
            kernel = kernel.fn
        return names

    def candidate_of(self, config: TritonConfig) -> Candidate:
        """The candidate that one of Triton's configs is stored as."""
        settings = {name: _plain(value) for name, value in config.all_kwargs().items()}
        if len(self._hooks) > 1 and config.pre_hook in self._hooks:
            settings["pre_hook"] = self._hooks.index(config.pre_hook)
        return Candidate(NAME, settings)

    def stored(self, config: TritonConfig) -> Candidate:
        """`candidate_of` for a config that pruning made.

        Raises `InputError` if it loses anything.
        """
        again = self.config_of(candidate := self.candidate_of(config))
        if (again.all_kwargs(), again.pre_hook) != (config.all_kwargs(), config.pre_hook):
            raise InputError(
                f"pruning made the config {config}: keep to integers, booleans, strings, and the "
                "values and hooks that `configs` have"
            )
        return candidate

    def config_of(self, candidate: Candidate) -> TritonConfig:
        """Triton's config for a candidate, which pruning may have made. Always the same object."""
        if candidate in self.candidates:
            return self.candidates[candidate]
        if candidate not in self._made:
            settings = {n: self._values.get((n, v), v) for n, v in candidate.config.items()}
            hook = self._hooks[settings.pop("pre_hook", 0)]
            self._made[candidate] = _config_with(settings, hook)
        return self._made[candidate]

    def pruned(self, named: Arguments, keywords: Arguments) -> list[TritonConfig]:
        """The configs that Triton would time for these arguments. The first runs untuned."""
        configs = list(self.configs)
        if len(configs) > 1 and (prune := self.pruners.get("early_config_prune")):
            # It may edit them, and the kernel's digest must not depend on whether it has run.
            configs = list(prune(list(map(_copied, configs)), named, **keywords) or ())
        top_k = self.pruners.get("top_k", 1.0)
        most = top_k if isinstance(top_k, int) else max(int(len(configs) * top_k), 1)
        if (model := self.pruners.get("perf_model")) and len(configs) > most:
            return sorted(configs, key=lambda c: model(**named | keywords | c.all_kwargs()))[:most]
        return configs

    @cached_property
    def _hooks(self) -> list[Any]:
        return list(dict.fromkeys(config.pre_hook for config in self.configs))

    @cached_property
    def _values(self) -> dict[tuple[str, Any], Any]:
        """The value that each stored string of a setting stands for."""
        pairs = (pair for config in self.configs for pair in config.all_kwargs().items())
        return {(name, _plain(value)): value for name, value in pairs if not isinstance(value, int)}

    def _check(self) -> None:
        """Raise `InputError` for an option of the decorator that is malformed."""
        for option in ("key", "reset_to_zero", "restore_value"):
            if isinstance(names := getattr(self, option), str):
                raise InputError(f"{option} of {self.name} is a string: write [{names!r}]")
        for config in self.listed:
            if not hasattr(config, "all_kwargs"):
                raise InputError(f"a config of {self.name} is {config!r:.80}: use triton.Config")
        for option in ("reference", "inputs"):
            if (hook := getattr(self, option)) is not None and not callable(hook):
                raise InputError(f"{option} of {self.name} must be a function of the arguments")
        # Triton 3.6 passes over a `key` that names no argument, so working kernels have them.
        for name in (*self.reset_to_zero, *self.restore_value):
            if name not in self.arg_names:
                raise InputError(f"{self.name} has no argument {name!r} to reset or restore")
        for name, values in (self.space or {}).items():
            if name not in (*self.arg_names, *_CONFIG_OPTIONS):
                raise InputError(f"the space of {self.name} sets {name!r}, which it does not take")
            if isinstance(values, str) or not isinstance(values, Sequence):
                raise InputError(f"the space of {self.name} needs a list of values for {name}")
        top_k = self.pruners.get("top_k", 1.0)
        if not isinstance(top_k, int | float) or top_k <= 0 or (top_k > 1 and type(top_k) is float):
            raise InputError(f"top_k is {top_k!r}: give a count, or a fraction up to 1.0")
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise InputError(f"tolerance is {self.tolerance!r}: give a fraction, such as 0.01")

    def _all_configs(self) -> list[TritonConfig]:
        """The listed configs, followed by every combination in `space`."""
        import triton

        if self.space is None:
            return list(self.listed) or [triton.Config({})]
        count = math.prod(map(len, self.space.values())) if self.space else 0
        if count > MAX_CONFIGS:
            raise InputError(f"the space of {self.name} has {count} configs: keep to {MAX_CONFIGS}")
        configs = list(self.listed)
        first = configs[0] if configs else triton.Config({})  # has what the space leaves out
        for values in itertools.product(*self.space.values()) if count else ():
            settings = first.all_kwargs() | dict(zip(self.space, values, strict=True))
            configs.append(_config_with(settings, first.pre_hook))
        return configs


def defined() -> list[Definition]:
    """The kernels of the modules that this process has imported."""
    return list(_defined.values())


def definition_for(call: UserCall) -> Definition | None:
    """The imported kernel with the call's name and source, if there is one."""
    return next((d for d in defined() if d.name == call.kernel and d.source == call.source), None)


def _config_with(settings: Mapping[str, Any], pre_hook: Any) -> TritonConfig:
    """A `triton.Config` from one mapping of both constants and launch options."""
    import triton

    own = dict(settings)
    options = {name: own.pop(name) for name in (*_CONFIG_OPTIONS, "ir_override") if name in own}
    return triton.Config(own, pre_hook=pre_hook, **options)


def _copied(config: TritonConfig) -> TritonConfig:
    twin = copy.copy(config)
    twin.kwargs = dict(config.kwargs)
    return twin


def _plain(value: Any) -> bool | int | str:
    """A setting's value in a form that a candidate can store."""
    if type(value) in (bool, int, str):
        return value  # type: ignore[no-any-return]
    return f"{value.__name__}@{source.digest(value)}" if source.is_jitted(value) else str(value)

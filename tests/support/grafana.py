"""Checks a dashboard against the types in Grafana's foundation SDK, which come from its schema.

The SDK's own `from_json` skips unknown keys and takes any value, so this walks its annotations.
"""

import enum
import functools
import importlib
import inspect
import types
import typing

from grafana_foundation_sdk.models import dashboard, units

UNITS = {value for name, value in vars(units).items() if name in units.__annotations__}


def faults_of(data):
    """Each way in which `data` departs from the schema, as `path: what is wrong`."""
    return list(_faults(data, dashboard.Dashboard, "dashboard", None))


@functools.cache
def _fields(model):
    """The type of each of a model's JSON keys. Only `to_json` knows how the keys are spelt."""
    hints, probe = typing.get_type_hints(model), model()
    for name in hints.keys() - inspect.signature(model).parameters.keys():
        hints[name] = typing.Literal[getattr(probe, name)]  # a constant
    for name in hints:
        setattr(probe, name, name)
    return {key: hints[name] for key, name in probe.to_json().items()}


def _plugin(name):
    return importlib.import_module(f"grafana_foundation_sdk.models.{name}")


def _plugin_fields(model, panel):
    """The types that the schema leaves to a panel's plugin and its data source's."""
    if model is dashboard.Panel:
        query = _plugin(panel["datasource"]["type"]).Dataquery
        return {"options": _plugin(panel["type"]).Options | None, "targets": list[query]}
    if model is dashboard.FieldConfig:
        return {"custom": getattr(_plugin(panel["type"]), "FieldConfig", None) or types.NoneType}
    return {}


def _faults(value, kind, path, panel):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        options = [it for it in arguments if it is not types.NoneType or value is None]
        yield from min((list(_faults(value, it, path, panel)) for it in options), key=len)
    elif origin is typing.Literal or isinstance(kind, enum.EnumType):
        allowed = arguments or [member.value for member in kind]
        if value not in allowed or isinstance(value, bool):
            yield f"{path}: {value!r} is none of {list(allowed)}"
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _faults(item, arguments[0], f"{path}[{index}]", panel)
    elif origin is dict and isinstance(value, dict):
        for key, item in value.items():
            yield from _faults(item, arguments[1], f"{path}.{key}", panel)
    elif hasattr(kind, "to_json") and isinstance(value, dict):
        yield from _object_faults(value, kind, path, value if kind is dashboard.Panel else panel)
    elif kind is not object and type(value) not in ((int, float) if kind is float else (kind,)):
        yield f"{path}: {value!r} is no {getattr(kind, '__name__', kind)}"


def _object_faults(data, model, path, panel):
    try:
        fields = _fields(model) | _plugin_fields(model, panel)
    except (KeyError, TypeError, AttributeError, ModuleNotFoundError) as error:
        yield f"{path}: no plugin for its type or data source ({error})"
        return
    for key, kind in _fields(model).items():
        if key not in data and types.NoneType not in typing.get_args(kind):
            yield f"{path}.{key}: is missing"
    for key, value in data.items():
        if key in fields:
            yield from _faults(value, fields[key], f"{path}.{key}", panel)
        else:
            yield f"{path}.{key}: is unknown"
    unit = data.get("unit", "none") if model is dashboard.FieldConfig else "none"
    if isinstance(unit, str) and unit not in UNITS and not unit.startswith(("prefix:", "suffix:")):
        yield f"{path}.unit: {unit!r} is no unit"

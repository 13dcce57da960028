"""Settings for `gemmtune serve`: each flag can also come from the environment or a TOML file."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

import typer

from gemmtune.core.errors import InputError, first_line
from gemmtune.workloads.fields import folded, shown, suggestion

# Kubernetes sets GEMMTUNE_PORT to a URL in every pod beside a service called gemmtune.
PREFIX = "GEMMTUNE_SERVE_"
MAX_BYTES = 1 << 20

_OWN_VARIABLES = {
    "db": "GEMMTUNE_DB",
    "kernels": "GEMMTUNE_KERNELS",
    "trusted_network": "GEMMTUNE_TRUSTED_NETWORK",
}
_CHOICES = ("serve", "log_format")
_FLAGS_ONLY = ("config", "json", "help")


def apply(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's settings, and over them the environment's, the defaults of the flags."""
    options: dict[str, Any] = {
        o.opts[0].lstrip("-").replace("-", "_"): o for o in context.command.params
    }
    options = {key: option for key, option in options.items() if key not in _FLAGS_ONLY}
    given = {}
    for key, value in (_read(path) if path else {}).items():
        if (setting := folded(key)) not in options:
            raise InputError(f"{path} has no setting {shown(key)}: {suggestion(key, [*options])}")
        if setting in given:
            raise InputError(f"{path} sets {setting} twice: keep one")
        is_choice = setting in _CHOICES and isinstance(value, str)
        given[setting] = folded(value) if is_choice else value, f"{key} in {path}"
    for key in options:
        name = _OWN_VARIABLES.get(key, PREFIX + key.upper())
        if text := os.environ.get(name, "").strip():
            given[key] = _listed(text, name) if options[key].multiple else text, name
    context.default_map = {
        str(options[key].name): _checked(context, options[key], value, source)
        for key, (value, source) in given.items()
    }
    return path


def _listed(text: str, name: str) -> Any:
    """The values in an environment variable, which has commas between them or is JSON."""
    try:
        return json.loads(text) if text[0] in "[{" else [part.strip() for part in text.split(",")]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {first_line(error)}") from None


def _read(path: Path) -> dict[str, Any]:
    from gemmtune.workloads.files import naming, read_text

    with naming(f"the settings {path}"):
        text = read_text(path, MAX_BYTES, may_be_empty=True)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"the settings {path} are not TOML ({first_line(error)}): write lines like "
            'log_format = "json" or share_gpu = true'
        ) from None


def _checked(context: typer.Context, option: Any, value: Any, source: str) -> Any:
    """Turn a setting into its flag's text, and check it as the flag would be checked."""

    def text(item: Any) -> str:
        return item if isinstance(item, str) else json.dumps(item, default=str)

    many = option.multiple
    items = value if isinstance(value, list) else [value]
    if not many and isinstance(value, dict):
        raise InputError(f"{source} is a table: put the settings under no [header]")
    if not many and isinstance(value, list):
        raise InputError(f"{source} has several values: give one")
    texts = [text(item) for item in items] if many else text(value)
    try:
        option.process_value(context, texts)
    except typer.BadParameter as error:
        raise InputError(f"{source}: {error.message.removeprefix('Value error, ')}") from None
    return texts

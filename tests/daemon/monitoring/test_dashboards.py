"""The shipped dashboards against Grafana's schema."""

import functools
import json
import operator
from importlib import resources

import pytest

from support.grafana import faults_of

FOLDER = resources.files("gemmtune") / "dashboards" / "grafana" / "dashboards"
STAT, SERIES = "panels 0", "panels 6"


def read(name):
    return json.loads((FOLDER / name).read_text())


@pytest.mark.parametrize("name", sorted(path.name for path in FOLDER.iterdir()))
def test_a_dashboard_fits_grafanas_schema(name):
    assert faults_of(read(name)) == []


@pytest.mark.parametrize(
    ("place", "key", "value", "fault"),
    [
        ("", "refesh", "30s", "refesh: is unknown"),
        ("", "graphTooltip", 3, "3 is none of [0, 1, 2]"),
        ("", "schemaVersion", "39", "'39' is no int"),
        ("", "tags", "gemmtune", "is no list"),
        ("links 0", "type", "dashboard", "'dashboard' is none of"),
        ("templating list 1", "refresh", True, "True is none of"),
        (STAT, "type", "stats", "no plugin"),
        (STAT, "gridPos", {"w": 4, "x": 0, "y": 0}, "gridPos.h: is missing"),
        (f"{STAT} options", "graphMode", "off", "'off' is none of"),
        (f"{STAT} options reduceOptions", "calc", [], "calc: is unknown"),
        (f"{STAT} fieldConfig defaults", "unit", "seconds", "'seconds' is no unit"),
        (f"{STAT} fieldConfig defaults mappings 0", "type", "values", "'values' is none of"),
        (f"{STAT} fieldConfig defaults thresholds", "mode", "abs", "'abs' is none of"),
        (f"{SERIES} fieldConfig defaults custom", "fillopacity", 8, "fillopacity: is unknown"),
        (f"{SERIES} fieldConfig defaults custom stacking", "mode", "on", "'on' is none of"),
        (f"{SERIES} targets 0", "legend", "x", "legend: is unknown"),
    ],
)
def test_the_check_finds_a_mistake(place, key, value, fault):
    dashboard = read("service.json")
    steps = [int(step) if step.isdigit() else step for step in place.split()]
    functools.reduce(operator.getitem, steps, dashboard)[key] = value
    (found,) = faults_of(dashboard)
    assert fault in found

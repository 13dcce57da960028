"""A family's version changes only when its revision is raised, or its tools change."""

import ast
import hashlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from gemmtune.core.target import FAMILIES, H100
from gemmtune.kernels import registry, versions

KERNELS = Path(versions.__file__).parent
SHARED = ("tl", "epilogue")  # every family runs Triton kernels for some epilogues
FOLDERS = {"triton": SHARED, "cute": ("cute", *SHARED), "library": ("library", *SHARED)}

# By family: the revision, and the digest of the code when that was last reviewed.
REVIEWED = {
    "triton": (1, "355b6b40cf3e"),
    "cute": (1, "ea9d667857c7"),
    "library": (1, "f6f144557bba"),
}


def words_of(node):
    """A syntax tree less its docstrings and imports, in words that every Python agrees on."""
    if isinstance(node, list):
        return [
            word for item in node if not is_docstring_or_import(item) for word in words_of(item)
        ]
    if isinstance(node, ast.AST):
        return [type(node).__name__, *words_of([value for _, value in ast.iter_fields(node)])]
    return [] if node is None else [repr(node)]


def is_docstring_or_import(statement):
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, ast.Import | ast.ImportFrom)


def digest_of(sources):
    return hashlib.sha256(str(words_of([*map(ast.parse, sources)])).encode()).hexdigest()[:12]


@pytest.mark.parametrize("family", FOLDERS)
def test_an_edit_to_a_family_has_been_weighed_against_its_revision(family):
    paths = sorted(path for name in FOLDERS[family] for path in (KERNELS / name).rglob("*.py"))
    found = versions.REVISIONS[family], digest_of(path.read_text() for path in paths)
    assert found == REVIEWED[family], (
        f"The code of {family} has changed. If a config can now compute something else, or run at "
        "another speed, raise the revision in kernels/versions.py. Then update REVIEWED."
    )


def test_comments_and_docstrings_ask_for_no_review():
    plain = digest_of(["def f(x):\n    return x + 1"])
    assert digest_of(['def f(x):\n    """Add one."""\n    return x + 1  # one']) == plain
    assert digest_of(["def f(x):\n    return x + 2"]) != plain


def test_a_target_holds_only_revisions_and_tools():
    families = registry.target_for(H100).families
    tools = {"triton": [], "library": ["torch"], "cute": versions.cute_tool_versions()}
    for family in tools.keys() & families.keys():
        assert families[family].keys() == {"revision", "triton", *tools[family]}


def test_the_versions_of_a_familys_kernels_merge():
    first = SimpleNamespace(family="f", versions=lambda: {"revision": "1", "a": "7"})
    second = SimpleNamespace(family="f", versions=lambda: {"revision": "2", "b": "8"})
    merged = {"f": {"revision": "1, 2", "a": "7", "b": "8"}}
    assert registry.target_for(H100, [first, second]).families == merged
    assert registry.target_for(H100, [second, first]).families == merged


def test_the_list_of_families_is_the_registrys():
    listed = {kernel.family for kernel in registry.all_kernels()}
    assert listed | {"cute"} == set(FAMILIES) == versions.REVISIONS.keys()

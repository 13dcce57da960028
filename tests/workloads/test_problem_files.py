import json
import subprocess
import sys

import pytest

from gemmtune.core.epilogue import Capture, Epilogue, Node, Output
from gemmtune.core.errors import InputError
from gemmtune.workloads.sites import contiguous_site
from gemmtune.workloads.sources import MAX_SOURCE_BYTES, PlanOptions, plan, read_source

GROUPED = {"op": "grouped_mm", "dtype": "bfloat16", "groups": 8, "m": "u0", "n": 96, "k": 64}
FIXED = GROUPED | {"hints": {"s0": 100}, "constraints": ["u0 == 6 * s0"]}
DENSE = {"op": "mm", "m": 16, "n": 100, "k": 64}
BOTH = ["ragged_m bfloat16 600x96x64 g8 kk", "dense bfloat16 16x100x64 kk"]

TEXTS = {
    ".json": json.dumps({"problems": [FIXED, DENSE]}, indent=2),
    ".yaml": """# Größen
problems:
  - &first
    Op: Grouped_MM
    dtype: bf16
    groups: 8
    M: u0
    n: 96
    k: 64
    hints: {s0: 1e2}
    constraints:
      - u0 == 6 * s0
  - {<<: {k: 64, m: 1}, op: mm, m: 16, n: 0100}
""",
    ".toml": """k = 64
[[problems]]
op = "grouped-mm"
dtype = "torch.bfloat16"
groups = "8"
m = "u0"
n = 96.0
hints.s0 = 100
constraints = "u0 == 6 * s0"
[[problems]]
m = 16
n = 100
""",
}


def described(document, **options):
    tasks = plan(document, PlanOptions(**options))
    return [task.problem.site.describe(task.loads[0].rows) for task in tasks]


@pytest.mark.parametrize(
    ("suffix", "named"), [*((suffix, True) for suffix in TEXTS), (".json", False), (".yaml", False)]
)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-16-be", "\n"),
        ("cp1252", "\r"),
    ],
)
def test_every_format_however_it_is_saved(tmp_path, suffix, named, encoding, newline):
    path = tmp_path / ("problems" + (suffix.upper() if named else ""))
    path.write_bytes(TEXTS[suffix].replace("\n", newline).encode(encoding))
    assert described(read_source(str(path))) == BOTH


@pytest.mark.parametrize(
    "text",
    [
        f"// notes\n[{json.dumps(FIXED)}, /* , */ {json.dumps(DENSE | {'name': 'a//b,]'})},]",
        f"{json.dumps(FIXED)}\n{json.dumps(DENSE)}\n",
        f"```json\n{TEXTS['.json']}\n```\n",
    ],
)
def test_json_as_people_write_it(tmp_path, text):
    (tmp_path / "p.json").write_text(text)
    assert described(read_source(str(tmp_path / "p.json"))) == BOTH


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{m: 4,096, n: 64, k: 64}", "4096x64x64"),
        ("{n: 1,048,576, k: 64, m: 4,128}", "4128x1048576x64"),
        ("{m: s0, n: 64, k: 64, hints: {s0: 2,048}}", "2048x64x64"),
        ("{m: tokens, n: tokens, k: hidden, hints: {hidden: 64}}", "4096x4096x64"),
    ],
)
def test_yaml_sizes_are_read_as_they_are_meant(tmp_path, text, expected):
    (tmp_path / "p.yaml").write_text(text)
    assert described(read_source(str(tmp_path / "p.yaml"))) == [f"dense bfloat16 {expected} kk"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("m: 4, 096, n: 8", "096 has no key"),
        ("m: 4,5, n: 8", "4,5"),
        ("m: 16.000, n: 8", "16.000"),
        ("m: 4, n: 8, dtype:fp16", "'dtype:fp16' is unknown"),
        ("m: 4, n: hiden_size, hints: {hidden_size: 2048}", "did you mean hidden_size"),
        ("m: s0, n: 8, hints: {S0: 96}", "did you mean S0"),
        ("m: u0, n: 8, constraints: [uo == 96]", "did you mean uo"),
        ("op: grouped_mm, groups: 2, m: 8, n: 8, load: counts.csv", "a file with --load"),
        ("m: Tokens, n: 8, hints: {tokens: 2048}", "did you mean tokens"),
        ("m: u0, n: 8, hints: {batch: 2}, constraints: [u0 == bacth]", "did you mean batch"),
        ("m: tokens, n: 8, constraints: [tokns <= 64]", "did you mean tokns"),
        ("m: 4, n: 2 * width", "n uses 'width', which has no value"),
    ],
)
def test_a_slip_in_yaml_is_refused(tmp_path, fields, cause):
    (tmp_path / "p.yaml").write_text(f"{{{fields}, k: 64}}")
    with pytest.raises(InputError, match=cause):
        plan(read_source(str(tmp_path / "p.yaml")))


def test_a_folder_gives_a_config_that_can_be_sent_as_strict_json(tmp_path):
    (tmp_path / "config.json").write_text('{"d_model": 8, "d_ff": 24, "limit": [0, Infinity]}')
    sent = json.dumps(read_source(str(tmp_path)), allow_nan=False)
    assert described(json.loads(sent), tokens=(4,))[1] == "dense bfloat16 4x8x24 kk"


def test_plan_opens_no_file(tmp_path):
    (tmp_path / "p.json").write_text(json.dumps(DENSE))
    (tmp_path / "load.json").write_text("[1, 1, 1, 1, 1, 1, 1, 1]")
    with pytest.raises(InputError, match="unknown model"):
        plan(str(tmp_path / "p.json"))
    with pytest.raises(InputError, match="give a list"):
        plan(FIXED | {"load": str(tmp_path / "load.json")})


def test_planning_needs_no_torch():
    code = (
        "import sys; from gemmtune.workloads.sources import plan;"
        f"plan('mixtral'); plan({GROUPED}); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (DENSE | {"groups": 4}, "batched bfloat16 16x100x64 g4 kk"),
        (DENSE | {"b_major": "N"}, "dense bfloat16 16x100x64 kn unaligned"),
        (DENSE | {"m": "4,096", "dtype": "half"}, "dense float16 4096x100x64 kk"),
        (FIXED | {"form": "ragged_k", "m": 32, "k": "u0"}, "ragged_k bfloat16 32x96x600 g8 mn"),
        (GROUPED | {"observed": {"m": 1089}}, "ragged_m bfloat16 1089x96x64 g8 kk"),
    ],
)
def test_forms_and_layouts(problem, expected):
    assert described(problem) == [expected]


def test_tokens_set_only_the_rows_that_are_left_open():
    tasks = plan([GROUPED | {"top_k": 2}, DENSE], PlanOptions(tokens=(4, 50)))
    assert [task.loads[0].rows for task in tasks] == [8, 100, 16]
    assert max(tasks[0].loads[0].sizes) <= 4


def test_a_problem_takes_its_own_load_unless_one_is_given():
    problem = FIXED | {"groups": 3, "load": [0, 1, 2]}
    assert plan(problem)[0].loads[0].sizes == (0, 200, 400)
    assert plan(problem, PlanOptions(loads=[[5, 1, 0]]))[0].loads[0].sizes == (500, 100, 0)


def test_alignment_is_that_of_the_operands_and_captures():
    assert contiguous_site("dense", "bfloat16", 5, 12, 64).aligned
    assert not contiguous_site("dense", "bfloat16", 5, 64, 12).aligned
    nodes = (Node("acc"), Node("capture", index=0), Node("add", (0, 1)))
    residual = Epilogue(nodes, (Output(2, "bfloat16"),), (Capture("bfloat16", "full"),))
    assert not contiguous_site("dense", "bfloat16", 5, 12, 64, epilogue=residual).aligned


@pytest.mark.parametrize(
    ("document", "options", "cause"),
    [
        ({}, {}, "key m is missing"),
        (None, {}, "give a list"),
        ({"problems": []}, {}, "give a list"),
        ([DENSE, 7], {}, "problem 2: it is 7"),
        ([DENSE] * 1025, {}, "at most 1024"),
        ([FIXED | {"groups": 65536}] * 100, {}, "group sizes"),
        (DENSE | {"contraints": []}, {}, "did you mean constraints"),
        (DENSE | {"op": "conv"}, {}, "op is 'conv'"),
        (DENSE | {"dtype": "int8"}, {}, "dtype is 'int8'"),
        (DENSE | {"m": "NaN"}, {}, "m is 'NaN'"),
        (DENSE | {"m": True}, {}, "m is True"),
        (DENSE | {"m": -4}, {}, "m is -4"),
        (DENSE | {"M": 17}, {}, "'m' is given twice"),
        (DENSE | {"op": "grouped_mm"}, {}, "groups is missing"),
        (DENSE | {"form": "ragged_k"}, {}, "use op grouped_mm"),
        (DENSE | {"load": [1]}, {}, "has no load"),
        (FIXED | {"hints": [100]}, {}, "hints is"),
        (FIXED | {"hints": {"s0": -1}}, {}, "hint 's0' is -1"),
        (FIXED | {"hints": {"s0": 0}}, {}, "m is 0"),
        (FIXED | {"constraints": [5]}, {}, "constraints is"),
        ([DENSE, GROUPED | {"constraints": ["u0 > 5", "u0 < 5"]}], {}, "problem 2: .* clash"),
        (FIXED, {"tokens": (16,)}, "leave out --tokens"),
        (FIXED, {"tp": 2}, "--tp and --ep"),
        (DENSE, {"loads": [[1, 2]]}, "leave out --load"),
    ],
)
def test_a_bad_problem_names_the_cause(document, options, cause):
    with pytest.raises(InputError, match=cause):
        plan(document, PlanOptions(**options))


def doubling(line):
    return "a0: &a0 {x: 1}\n" + "".join(line.format(i + 1, i) for i in range(60))


BAD_FILES = {
    "alias bomb.yaml": (doubling("a{0}: &a{0} [*a{1}, *a{1}]\n"), "aliases included"),
    "merge bomb.yaml": (doubling("a{0}: &a{0} {{<<: [*a{1}, *a{1}]}}\n"), "aliases included"),
    "string bomb.yaml": (f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 999}]", "aliases included"),
    "cycle.yaml": ("&a [*a]", "contains itself"),
    "deep.yaml": ("[" * 500_000, "levels deep|nesting depth"),
    "deep.json": ("[" * 500_000, "levels deep"),
    "deep.toml": ("a = " + "[" * 500_000, "levels deep"),
    "dotted.toml": ("a." * 500_000 + "a = 1", "levels deep"),
    "quotes.json": ('"' + '\\"' * 500_000, "not valid JSON"),
    "digits.json": ('{"m": ' + "9" * 500_000 + "}", "not valid JSON"),
    "large.json": (" " * (MAX_SOURCE_BYTES + 1), "limit of 2 MiB"),
    "empty.json": ("\n", "empty"),
    "binary.json": ("PK\3\4\0\0x", "not text"),
    "cut.json": ('{"m": 1,\n"n": ', "line 2"),
    "twice.json": ('{"m": 1, "m": 2}', "given twice"),
    "twice.yaml": ("m: 1\nm: 2", "given twice"),
    "tabs.yaml": ("hints:\n\ts0: 1", "not tabs"),
    "prose.txt": ("some notes", "give a model config or problems"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused(tmp_path, name):
    text, cause = BAD_FILES[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .*({cause})"):
        read_source(str(tmp_path / name))


def test_a_yaml_tag_builds_no_object(tmp_path):
    (tmp_path / "p.yaml").write_text(f"m: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    with pytest.raises(InputError, match=r"the tag .* is not allowed"):
        read_source(str(tmp_path / "p.yaml"))
    assert not (tmp_path / "made").exists()

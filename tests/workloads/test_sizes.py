import itertools
import random
import re

import pytest

from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.workloads.sizes import solve_sizes
from gemmtune.workloads.sizes.solver import DEFAULT_SIZE, MAX_CONSTRAINTS, MAX_SYMBOLS
from support.sampling import FULL


def total(count, prefix="u"):
    return " + ".join(f"{prefix}{i}" for i in range(count))


def rows(expression, constraints=(), hints=None, **evidence):
    solution = solve_sizes({"m": expression}, hints, constraints, **evidence)
    return solution.sizes["m"], solution.size_reasons["m"].partition(":")[0]


def python_value(text, values):
    """Python itself is the independent check, on text that these tests wrote."""
    return eval(text, {"__builtins__": {}, "min": min, "max": max}, values)


@pytest.mark.parametrize(
    "constraints",
    list(itertools.permutations(["u0 == s0 + s1", "u1 == u0", "u1 + u2 == s0 + s1 + 500"])),
)
def test_a_chain_of_equalities_in_any_order(constraints):
    solution = solve_sizes({"m": "u1", "n": "u2"}, {"s0": 10000, "s1": 500}, constraints)
    assert solution.symbols == {"s0": 10000, "s1": 500, "u0": 10500, "u1": 10500, "u2": 500}
    assert solution.symbol_reasons["u0"] == "constraints: u0 == s0 + s1"


@pytest.mark.parametrize("count", [64, 128, 1024])
def test_a_long_sum_equal_to_a_backed_size_is_shared_evenly(count):
    solution = solve_sizes({"m": total(count)}, {"s0": 4096}, [f"6 * s0 == {total(count)}"])
    assert solution.sizes == {"m": 24576}
    assert {solution.symbols[f"u{i}"] for i in range(count)} == {24576 // count}


def test_a_sum_of_padded_symbols():
    constraints = [f"u{i} % 16 == 0" for i in range(128)] + [f"{total(128)} <= 50000"]
    solution = solve_sizes({"m": total(128)}, {}, constraints)
    assert solution.sizes == {"m": 50000}
    assert set(solution.symbols.values()) == {384, 400}


def test_a_sum_of_symbols_that_are_rounded_up():
    padded = " + ".join(f"(u{i} + 127) // 128 * 128" for i in range(64))
    solution = solve_sizes({"m": padded}, {"s0": 4096}, [f"{total(64)} == 6 * s0"])
    assert 24576 <= solution.sizes["m"] <= 24576 + 64 * 127
    assert sum(solution.symbols.values()) == 24576 + 4096


@pytest.mark.parametrize(
    ("expression", "constraints", "expected"),
    [
        ("u0", ["u0 % 16 == 0", "u0 <= 500"], (496, "bounds")),
        ("u0 + u1", ["u0 + u1 == 100"], (100, "constraints")),
        ("u0 + u1", ["u0 + u1 <= 300"], (300, "bounds")),
        ("u0", ["u0 + u1 == 6 * s0", "u0 - u1 == 2"], (25, "constraints")),
        ("u0", ["s0 * u0 == 96"], (12, "constraints")),
        ("u0", ["u0 // s0 == 3"], (31, "bounds")),
        ("u0", ["u0 == min(s0, u1)", "u1 >= 9"], (8, "constraints")),
        ("max(u0, u1)", ["u0 + u1 == 10", "u1 >= 1"], (10, "bounds")),
        ("u0", ["u0 != 7", "1 <= u0 < 8"], (6, "bounds")),
        ("u0", ["u0 == 3 or u0 == 5"], (5, "bounds")),
        ("u0", ["u0 <= 0"], (0, "constraints")),
        ("2 * s0 + 1", [], (17, "hint")),
        (12, [], (12, "given")),
        (total(64), [], (DEFAULT_SIZE, "default")),
        ("u0", ["u0 >= 100000"], (100000, "default")),
        ("u0", ["u0 % 1000 == 0"], (4000, "default")),
        ("u0", ["u0 % 10000 == 0"], (10000, "default")),
        # torch states the range of the integer type, which says nothing of real sizes.
        ("u0", ["u0 <= 9223372036854775806", "u0 >= 0"], (DEFAULT_SIZE, "default")),
        ("u0", ["u0 <= 2147483647"], (DEFAULT_SIZE, "default")),
        ("u0", ["Eq(Mod(u0, 16), 0)", "Ne(u0, 496)", "Le(Max(u0, 1), 500)"], (480, "bounds")),
        ("CeilDiv(u0, 8)", ["(u0 >= 1) & (u0 <= 17)"], (3, "bounds")),
    ],
)
def test_a_dimension_and_its_source(expression, constraints, expected):
    assert rows(expression, constraints, {"s0": 8}) == expected


def test_evidence_counts_in_order():
    bound, seen, stated = ["u0 <= 9000"], {"m": 1089}, {"m": 2048}
    assert rows("u0", ["u0 == 7"], observed=seen, workload=stated) == (7, "constraints")
    assert rows("u0", bound, observed=seen, workload=stated) == (1089, "observed")
    assert rows("u0", bound, workload=stated) == (2048, "workload")
    assert rows("u0", bound) == (9000, "bounds")
    assert rows("u0") == (DEFAULT_SIZE, "default")


def test_evidence_gives_way_to_the_constraints():
    assert rows("u0", ["u0 % 16 == 0"], observed={"m": 1089}) == (1088, "observed")
    assert rows("u0", ["u0 <= 500"], workload={"m": 1089}) == (500, "workload")


def test_an_observed_symbol_decides_the_dimension():
    assert rows("2 * u0", observed={"u0": 21}) == (42, "derived")


def test_clashing_evidence_gives_one_answer_in_any_order():
    answers = [
        solve_sizes({"m": "u0"}, {}, ["u0 + u1 == 10"], observed=dict(pairs))
        for pairs in itertools.permutations([("u0", 7), ("u1", 7)])
    ]
    assert answers[0] == answers[1]


def test_evidence_for_a_name_that_nothing_uses_is_refused():
    with pytest.raises(InputError, match="observed 'rows' is no dimension"):
        rows("u0", observed={"rows": 21})


def test_dimensions_that_share_a_bound_both_get_some():
    assert solve_sizes({"m": "u0", "k": "u1"}, {}, ["u0 + u1 <= 300"]).sizes == {"m": 150, "k": 150}


def test_every_symbol_gets_a_value():
    solution = solve_sizes({"m": "u0", "k": "u1"}, {"s0": 8, "s1": 8}, ["s0 + s1 == u0"])
    assert solution.symbols == {"s0": 8, "s1": 8, "u0": 16, "u1": DEFAULT_SIZE}


def test_text_is_never_run(tmp_path):
    with pytest.raises(UnsupportedError):
        rows(f"open({str(tmp_path / 'ran')!r}, 'w').write('x')")
    assert not (tmp_path / "ran").exists()


def test_a_system_past_the_limits_is_refused():
    with pytest.raises(UnsupportedError, match=f"at most {MAX_SYMBOLS}"):
        rows(total(MAX_SYMBOLS + 1))
    with pytest.raises(UnsupportedError, match=f"at most {MAX_CONSTRAINTS}"):
        rows("u0", [f"u0 <= {i}" for i in range(MAX_CONSTRAINTS + 1)])


def test_a_hard_system_stops_at_the_time_limit():
    # Market split: a few dense equalities over 0-1 symbols defeat branch and bound.
    rng = random.Random(0)
    constraints = [f"u{i} <= 1" for i in range(60)]
    for _ in range(7):
        weights = [rng.randrange(100) for _ in range(60)]
        terms = " + ".join(f"{weight} * u{i}" for i, weight in enumerate(weights))
        constraints.append(f"{terms} == {sum(weights) // 2}")
    with pytest.raises(UnsupportedError, match="too long"):
        rows("u0", constraints, time_limit_s=0.5)


def random_size(rng, names, depth=2):
    if depth == 0 or rng.random() < 0.25:
        return rng.choice([*names, *names, "s0", str(rng.randrange(1, 20))])
    a, b = (random_size(rng, names, depth - 1) for _ in range(2))
    known = rng.choice(["s0", "2", "3", "8", "16"])
    sums = [f"({a} + {b})"] * 3 + [f"({a} - {b})", f"({known} * {a})"]
    return rng.choice(
        [*sums, f"({a} // {known})", f"({a} % {known})", f"min({a}, {b})", f"max({a}, {b})"]
    )


def satisfiable_system(rng, most_symbols, most_value):
    """Constraints that are written to hold at a point drawn first."""
    names = [f"u{i}" for i in range(rng.randint(1, most_symbols))]
    hints = {"s0": rng.choice([2, 6, 16, 128])}
    point = {name: rng.randint(0, most_value) for name in names} | hints
    constraints = []
    for _ in range(rng.randint(1, 6)):
        left, right = random_size(rng, names), random_size(rng, names, 1)
        gap = python_value(f"{left} - {right}", point)
        slack = rng.randint(1, most_value)
        op, shift = rng.choice([("==", 0), ("==", 0), ("<=", slack), (">", -slack), ("!=", 1)])
        constraints.append(f"{left} {op} {right} + {gap + shift}")
    return names, hints, constraints, " + ".join(rng.sample(names, rng.randint(1, len(names))))


@pytest.mark.parametrize("seed", [*range(60 if FULL else 20), 104, 253, 1021])
def test_every_constraint_holds_on_a_random_satisfiable_system(seed):
    rng = random.Random(seed)
    _, hints, constraints, size = satisfiable_system(rng, 6, rng.choice([40, 5000, 200_000]))
    solution = solve_sizes({"m": size}, hints, constraints, time_limit_s=120)
    assert [text for text in constraints if not python_value(text, solution.symbols)] == []
    assert min(solution.symbols.values()) >= 0
    assert solution.sizes["m"] == python_value(size, solution.symbols)


@pytest.mark.parametrize("seed", range(100, 130 if FULL else 110))
def test_the_order_and_the_names_do_not_matter(seed):
    rng = random.Random(seed)
    names, hints, constraints, size = satisfiable_system(rng, 5, 3000)
    new_names = dict(
        zip(names, rng.sample(["z", "a", "u10", "u2", "rows"], len(names)), strict=True)
    )

    def renamed(text):
        return re.sub(r"u\d+", lambda match: new_names[match[0]], text)

    first = solve_sizes({"m": size}, hints, constraints, time_limit_s=120)
    shuffled = [renamed(text) for text in rng.sample(constraints, len(constraints))]
    second = solve_sizes({"m": renamed(size)}, hints, shuffled, time_limit_s=120)
    assert (first.sizes, first.size_reasons) == (second.sizes, second.size_reasons)
    assert sorted(first.symbols.values()) == sorted(second.symbols.values())


@pytest.mark.parametrize("seed", range(200, 240 if FULL else 220))
def test_the_solver_agrees_with_trying_every_point(seed):
    rng = random.Random(seed)
    names, hints, constraints, size = satisfiable_system(rng, 3, 9)
    constraints += [f"{name} <= 9" for name in names]
    constraints.append(f"{random_size(rng, names)} <= {rng.randrange(12)}")
    points = (
        dict(zip(names, values, strict=True)) | hints
        for values in itertools.product(range(10), repeat=len(names))
    )
    everything = compile(" and ".join(constraints), "constraints", "eval")
    possible = {python_value(size, point) for point in points if python_value(everything, point)}
    if not possible:
        with pytest.raises(InputError, match=r"clash|cannot hold"):
            rows(size, constraints, hints, time_limit_s=120)
        return
    assert rows(size, constraints, hints, time_limit_s=120)[0] == max(possible)
    nearest = min(possible, key=lambda value: (abs(value - 7), value))
    assert rows(size, constraints, hints, observed={"m": 7}, time_limit_s=120)[0] == nearest


@pytest.mark.parametrize(
    ("term", "constraints", "observed", "expected"),
    [
        ("max(u{}, 8)", [f"{total(64)} == 24576"], {}, 24576),
        ("max(u{}, 8)", [f"{total(64)} == 96"], {}, 512),
        ("min(u{}, 300)", [], {"m": 1089}, 1089),
        ("(max(u{}, 8) + 7) // 8 * 8", [], {"m": 10089}, 10088),
        ("u{}", [f"u{i} != 1" for i in range(64)], {}, DEFAULT_SIZE),
    ],
)
def test_many_clamped_symbols(term, constraints, observed, expected):
    size = " + ".join(term.format(i) for i in range(64))
    solution = solve_sizes({"m": size}, {}, constraints, observed=observed, time_limit_s=120)
    assert solution.sizes["m"] == python_value(size, solution.symbols) == expected
    assert all(python_value(text, solution.symbols) for text in constraints)
    assert max(solution.symbols.values()) - min(solution.symbols.values()) <= 8


def test_element_counts_past_32_bits():
    assert rows("u0", ["u0 + u1 == 7516192768", "u0 == u1"]) == (3758096384, "constraints")


def test_a_size_that_must_be_negative_is_refused():
    with pytest.raises(InputError, match="m comes to -3"):
        rows("u0 - 8", ["u0 == 5"])


@pytest.mark.parametrize("experts", [8, 12])
def test_a_few_clamped_experts_are_solved_in_time_and_evenly(experts):
    size = " + ".join(f"max(u{number}, 8)" for number in range(experts))
    solution = solve_sizes({"m": size}, {}, [f"{total(experts)} == {400 * experts}"])
    assert set(solution.symbols.values()) == {400}

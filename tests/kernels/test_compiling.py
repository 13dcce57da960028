"""The kernels compile for sm_90 with no GPU, into the code that they are meant to be."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gemmtune.kernels.versions import why_no_cute

pytestmark = pytest.mark.xdist_group("compiling")


@contextlib.contextmanager
def compiling_child(cache, **settings):
    """Yields a function that gets reports by name. Triton cannot compile where it interprets."""
    environment = os.environ | {"GEMMTUNE_CACHE": str(cache), "CUDA_VISIBLE_DEVICES": ""} | settings
    for name in ("TRITON_INTERPRET", "TRITON_DEFAULT_FP_FUSION"):
        environment.pop(name, None)
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command, log = [sys.executable, "-m", "support.compiling"], cache.with_suffix(".log")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with (
        log.open("w") as errors,
        subprocess.Popen(command, env=environment, stderr=errors, **pipes) as child,
    ):

        def ask(name):
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(f"{name}\n".encode())
            answer = child.stdout.readline()
            assert answer, log.read_text()[-3000:]
            return json.loads(answer)

        try:
            yield ask
        finally:
            child.kill()


@pytest.fixture(scope="module")
def with_triton(tmp_path_factory):
    with compiling_child(tmp_path_factory.mktemp("cache"), PYTHONWARNINGS="error") as ask:
        yield ask


@pytest.fixture(scope="module", params=["triton", "cute"])
def reports(request, tmp_path_factory):
    if request.param == "triton":
        return request.getfixturevalue("with_triton")("triton")
    if why_no_cute():
        pytest.skip(why_no_cute())
    with compiling_child(tmp_path_factory.mktemp("cache")) as ask:
        return ask("cute")


def test_every_default_fits_the_card_and_spills_nothing(reports):
    defaults = [report for report in reports if report["default"]]
    assert len(defaults) >= 6
    for report in defaults:
        assert report["shared_bytes"] <= 232_448, report
        assert report["spill_bytes"] == 0, report


def test_large_tiles_keep_several_wgmmas_in_flight(reports):
    large = [r for r in reports if r["default"] and r["tma"] and r["config"]["block_m"] >= 128]
    assert large
    for report in large:
        if report["fp8_wgmmas"]:  # it waits once for each period, which takes four
            assert report["fp8_wgmmas"] >= 2 * report["waits"], report
        else:
            assert report["waits_with_one_pending"] > 0, report
        assert report["tma_loads"] > 0, report


def test_the_cute_kernels_wait_for_the_previous_one_first(reports):
    if reports[0]["kernel"].startswith("triton"):
        pytest.skip("a Triton GEMM reads settled offsets ahead of its wait")
    for report in reports:
        assert report["first_accesses"] == ["ACQBULK"], report


def test_the_flat_triton_loop_is_pipelined(reports):
    flat = [report for report in reports if report["config"].get("flatten")]
    assert flat or reports[0]["kernel"].startswith("cute")
    for report in flat:
        # The prologue loads both operands for every stage but one; the loop loads them once more.
        assert report["tma_loads"] >= 2 * (report["config"]["stages"] - 1), report


@pytest.fixture(scope="module")
def layer(with_triton):
    return with_triton("layer")


def test_the_layers_kernels_wait_before_they_touch_memory_or_let_the_next_start(layer):
    for report in layer:
        assert report["chained"], report
        assert report["order"][0] == "ACQBULK", report
        assert report["order"].count("PREEXIT") == 1, report


def test_the_fp8_gemm_for_few_tokens_pipelines_its_scales_beside_its_operands(layer):
    gemm = layer[0]
    assert gemm["fp8_mmas"] == 8
    assert {"LDGSTS.E", "LDGSTS.E.BYPASS.128"} <= gemm.keys()


def test_the_layers_kernels_move_16_bytes_at_a_time(layer):
    assert not any(report["spill_bytes"] for report in layer)
    *_, quantise, sort_and_quantise, gather, combine, gemm = layer
    assert quantise["LDG.E.128"] == sort_and_quantise["LDG.E.128"] == 2
    assert (gather["LDG.E.128"], gather["STG.E.128"]) == (1, 8)
    assert (combine["LDG.E.128"], combine["STG.E.128"]) == (8, 1)
    assert gemm["config"]["gather"]
    assert {name for name in gemm if name.startswith("LDGSTS")} == {"LDGSTS.E.BYPASS.128"}


def test_mxfp4_is_decoded_for_the_tensor_cores_with_no_spill(with_triton):
    found = with_triton("packed")
    assert [report["multiplied"] for report in found] == [["BF16"], ["BF16"], ["TF32"]]
    assert found[0]["from_registers"]
    assert not any(report["from_registers"] and report["left_in_flight"] for report in found)
    assert not any(report["spill_bytes"] for report in found)


def test_on_ampere_and_ada_a_transposed_operand_is_copied_asynchronously(with_triton):
    found = with_triton("older")
    assert len(found) == 3
    for report in found:
        assert set(report["wide_loads"]) == {"LDGSTS"}, report
        assert report["spill_bytes"] == 0, report
        assert 0 <= report["estimate_over_bytes"] <= 1024, report

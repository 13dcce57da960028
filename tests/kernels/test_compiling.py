"""The kernels compile for sm_90 with no GPU, into the code that they are meant to be."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from gemmtune.kernels.versions import why_no_cute

pytestmark = pytest.mark.xdist_group("compiling")


def compile_in_child(family, cache):
    """Triton cannot compile in a process where it interprets. Its warnings are errors there."""
    environment = os.environ | {"GEMMTUNE_CACHE": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    for name in ("TRITON_INTERPRET", "TRITON_DEFAULT_FP_FUSION"):
        environment.pop(name, None)
    if family != "cute":
        environment["PYTHONWARNINGS"] = "error"
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    command = [sys.executable, "-m", "support.compiling", family]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture(scope="module", params=["triton", "cute"])
def reports(request, tmp_path_factory):
    if request.param == "cute" and why_no_cute():
        pytest.skip(why_no_cute())
    return compile_in_child(request.param, tmp_path_factory.mktemp("cache"))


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
def layer(tmp_path_factory):
    return compile_in_child("layer", tmp_path_factory.mktemp("cache"))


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


def test_mxfp4_is_decoded_for_the_tensor_cores_with_no_spill(tmp_path):
    found = compile_in_child("packed", tmp_path)
    assert [report["multiplied"] for report in found] == [["BF16"], ["BF16"], ["TF32"]]
    assert found[0]["from_registers"]
    assert not any(report["from_registers"] and report["left_in_flight"] for report in found)
    assert not any(report["spill_bytes"] for report in found)


def test_on_ampere_and_ada_a_transposed_operand_is_copied_asynchronously(tmp_path):
    found = compile_in_child("older", tmp_path)
    assert len(found) == 3
    for report in found:
        assert set(report["wide_loads"]) == {"LDGSTS"}, report
        assert report["spill_bytes"] == 0, report
        assert 0 <= report["estimate_over_bytes"] <= 1024, report

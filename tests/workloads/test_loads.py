import io
import json
import os
import subprocess
import sys
from base64 import b64encode

import numpy as np
import pytest
import torch

from gemmtune.core.errors import InputError
from gemmtune.workloads.load_files import MAX_COUNTS, MAX_LOAD_BYTES, read_load_file
from gemmtune.workloads.loads import recorded_mix, routed_ids, routed_load, synthetic_task
from gemmtune.workloads.sites import contiguous_site

A, B = [1200, 0, 7, 55], [3, 41000, 9, 2]
LONG = "0,1200\n1,0\n2,7\n3,55\n"

FILES = {
    "row.csv": ("1200,0,7,55", [A]),
    "column.csv": ("1200\n0\n7\n55\n", [A]),
    "named column.csv": ('Layer 3\ntokens\n"1,200"\n0\n7\n55\n', [A]),
    "spaces.txt": ("# step 5\n1.2e+03  0 7 55\n3 41000 9 2\n", [A, B]),
    "header.csv": ("e0,e1,e2,e3\n1200,0,7,55\n\n3,41000,9,2\n", [A, B]),
    "sorted names.csv": ("e10,e11,e8,e9\n7,55,1200,0\n", [A]),
    "numbered header.csv": ("0,1,2,3\n1200,0,7,55\n", [A]),
    "pandas.csv": (",0,1,2,3\n0,1200,0,7,55\n1,3,41000,9,2\n", [A, B]),
    "labels.csv": ("domain,layer,e0,e1,e2,e3,Total\nc4,0,1200,0,7,55,1262\n", [A]),
    "step tokens.csv": ("step,tokens,e0,e1,e2,e3\n9,631,1200,0,7,55\n", [A]),
    "labelled rows.csv": ("layer 0,1200,0,7,55\nlayer 1,3,41000,9,2\n", [A, B]),
    "long.csv": ("Expert ID,Token count\n" + LONG, [A]),
    "long bare.csv": (LONG, [A]),
    "title.csv": ("Expert loads, 2026\n\nexpert,tokens\n" + LONG + "Total,1262\nThe end\n", [A]),
    "units.csv": ("expert,tokens\n(id),(n)\n" + LONG, [A]),
    "no units.csv": ("expert,tokens\n-,-\n" + LONG, [A]),
    "numpy.csv": ("# expert,tokens\n" + LONG, [A]),
    "sparse.csv": ("expert,tokens,share\n3,55,4%\n0,1200,95%\n2,7,1%\n", [A]),
    "from one.csv": ("expert,tokens\n1,1200\n2,0\n3,7\n4,55\n", [A]),
    "layers.csv": ("layer,expert,n\n0,0,1\n5,0,3\n5,1,4\n0,1,2\n", [[1, 2], [3, 4]]),
    "merged cells.csv": ("layer,expert,n\n0,0,1\n,1,2\n5,0,3\n,1,4\n", [[1, 2], [3, 4]]),
    "joined.csv": ("expert,n\n0,1\n1,2\nexpert,n\n0,3\n1,4\n", [[1, 2], [3, 4]]),
    "transposed.csv": ("expert,0,7\n0,1200,3\n1,0,41000\n2,7,9\n3,55,2\n", [A, B]),
    "layer columns.csv": ("layer 0,layer 1\n1200,3\n0,41000\n7,9\n55,2\n", [A, B]),
    "excel.csv": ("sep=;\nLast;;;\n1.200;0;7;55\n3;41.000;9;2,0\n;;;\n", [A, B]),
    "decimal comma.csv": ("1.200,0;0;7,000;55\n", [A]),
    "tabs.tsv": ("1 200\t0\t7\t55\n", [A]),
    "shares.csv": ("0.125,0.875\n", [[0.125, 0.875]]),
    "means.csv": ("800.125,100.250,25,5", [[800.125, 100.25, 25, 5]]),
    "German means.csv": ("800,125;100,25;25;5", [[800.125, 100.25, 25, 5]]),
    "German padded means.csv": ("800,125;100,250;25;5", [[800.125, 100.25, 25, 5]]),
    "German thousands.csv": ("1.200;0;7;55", [A]),
    "German table.csv": ("layer;e0;e1\n0;1.234;812\n1;96;1.950\n", [[1234, 812], [96, 1950]]),
    "pasted thousands.tsv": ("1,200\t0\t7\t55\n3\t41,000\t9\t2\n", [A, B]),
    "column of thousands.txt": ("1.200\n0\n7\n55\n", [A]),
    "named layers.csv": ("layer,expert,n\n0,0,1\n0,1,2\nmtp,0,3\nmtp,1,4\n", [[1, 2], [3, 4]]),
    "eighths.tsv": ("800.125\t100.250\t25\t5", [[800.125, 100.25, 25, 5]]),
    "rounded.csv": ("1.234,812,0", [[1.234, 812, 0]]),
    "margins.csv": ("layer,0,1,2,All\n0,1,2,3,6\n1,4,0,2,6\nAll,5,2,5,12", [[1, 2, 3], [4, 0, 2]]),
    "German mean.csv": ("Layer;e0;e1\nMittel;2,5;3,5\n0;1;5\n1;4;2", [[1, 5], [4, 2]]),
    "domains.csv": ("web,1,5\ncode,4,2\nmath,3,3\n", [[1, 5], [4, 2], [3, 3]]),
    "savetxt.txt": ("# layer expert tokens\n0 0 1\n0 1 2\n1 0 3\n1 1 4\n", [[1, 2], [3, 4]]),
    "series.csv": (",0\n" + LONG, [A]),
    "expert_ids.txt": ("2 1\n2 0\n", [[1, 1, 2]]),
    "step 9 expert_ids.csv": ("2.000e+00\n0\n2\n", [[1, 0, 2]]),
    "expert_ids.json": ("[[2, 1], [2, 0]]", [[1, 1, 2]]),
    "split.json": ('{"columns": [0, 1], "index": [0], "data": [[4, 9]]}', [[4, 9]]),
    "by expert.json": ('{"e0": {"0": 1, "1": 3}, "e1": {"0": 2, "1": 4}}', [[1, 2], [3, 4]]),
    "commented.jsonl": (f"// exported today\n{A}\n{B}\n", [A, B]),
    "all thousands.csv": ("55.713;0;52.019", [[55713, 0, 52019]]),
    "millions.csv": ("1.200.000;1.200;7", [[1200000, 1200, 7]]),
    "timed.csv": ("expert,tokens,latency,foo\n0,4,9,1\n1,6,9,1\n", [[4, 6]]),
    "by token.csv": (
        "token_id,layer,expert_id,weight\n0,0,2,.6\n0,0,1,.4\n1,0,2,.9\n1,0,3,.1\n0,1,1,1\n",
        [[0, 1, 2, 1], [0, 1, 0, 0]],
    ),
    "choices.csv": ("token,expert_0,expert_1\n0,2,1\n1,2,-1\n", [[0, 1, 2]]),
    "top k.csv": ("top1,top2\n2,1\n2,0\n", [[1, 1, 2]]),
    "ids.csv": ("expert_id\n2\n0\n2\n", [[1, 0, 2]]),
    "ids.json": ('{"token_ids": [7, 9], "topk_ids": [[2, 1], [2, 0]]}', [[1, 1, 2]]),
    "ids by layer.json": ('{"expert_ids": {"0": [1, 1], "1": [2, 0]}}', [[0, 2, 0], [1, 0, 1]]),
    "by token.jsonl": ('{"token": 0, "expert": 1}\n{"token": 1, "expert": 1}', [[0, 2]]),
    "choices.jsonl": (
        '{"layer": 0, "topk_ids": [2, 1]}\n{"layer": 0, "topk_ids": [2, 0]}\n'
        '{"layer": 1, "topk_ids": [1, 0]}',
        [[1, 1, 2], [1, 1, 0]],
    ),
    "flat.json": (json.dumps(A), [A]),
    "lines.jsonl": (f"{A}\n{B}\n", [A, B]),
    "nested.json": (json.dumps({"top_k": 2, "by_domain": {"c4": {"0": A, "7": B}}}), [A, B]),
    "notes.json": (json.dumps({"layers": [0, 7, 9, 11], "counts": [A, B]}), [A, B]),
    "counter.json": ('{"3": 55, "0": 1200, "2": "7"}', [A]),
    "rows.json": ('[{"expert": 1, "tokens": 9}, {"expert": 0, "tokens": 4}]', [[4, 9]]),
    "columns.json": ('{"expert": [1, 0], "tokens": [9, 4]}', [[4, 9]]),
}


@pytest.mark.parametrize("name", FILES)
def test_a_load_file_reads_the_same_however_it_is_saved(tmp_path, name):
    text, expected = FILES[name]
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]:
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        assert read_load_file(tmp_path / name) == expected


BAD_FILES = {
    "typo.csv": ("e0,e1,e2\n1,2,3\n4,x,6\n", "line 3, column 2, is 'x'"),
    "first typo.csv": ("5,6,x\n4,5,6\n", "line 1, column 3"),
    "error cell.csv": ("#DIV/0!,5,6\n4,5,6\n", "line 1, column 1"),
    "no layer.csv": ("layer,expert,n\n,0,1\n0,1,2\n", "line 2 has the layer ''"),
    "lost layer.csv": ("layer,expert,n\n0,0,1\n#REF!,1,2\n", "line 3 has the layer '#REF!'"),
    "negative.csv": ("5,-6,7\n", "column 2, is '-6'"),
    "short.csv": ("5,6,7\n4,5\n4,5,6\n", "line 2 has 2 values"),
    "short first.csv": ("4,5\n5,6,7\n4,5,6\n", "line 1 has 2 values"),
    "no counts.csv": ("expert,tokens\n0,\n1,\n2,\n", "line 2, column 2, is ''"),
    "long row.csv": ("layer,e0,e1\n0,1,2\n1,3,4,5\n", "line 3 has 4 values"),
    "token.csv": ("expert,token\n0,100\n1,5\n0,7\n", "name it tokens or token_id"),
    "many.txt": ("1 " * 4_000_000, "over 524288 counts"),
    "unknown.csv": ("expert,foo\n0,1\n1,2\n", r"columns \['foo'\] are not understood"),
    "letters.csv": ("layer,a,b,Total\n0,1,2,3\n", r"columns \['a', 'b'\] are not"),
    "weights.csv": ("expert,weight\n0,.1\n1,.9\n", "not understood"),
    "two counts.csv": ("expert,tokens,rows\n0,1,2\n1,2,3\n", "'tokens', 'rows'.*keep one"),
    "two counts.json": ('{"counts": [1, 2], "sizes": [3, 4]}', "'counts', 'sizes'.*keep one"),
    "scores.json": ('{"router_logits": [[1, 2]]}', "router_logits"),
    "doubt.csv": ("800.126;100.250;25", "column 1, is '800.126', a whole number or a decimal"),
    "maybe eighths.csv": ("1.125;7;55", "'1.125', a whole number or a decimal"),
    "not grouped.csv": ("1.200;7;41000", "'1.200', a whole number or a decimal"),
    "maybe German.csv": ("1,200;0;7;55", "'1,200', a whole number or a decimal"),
    "both marks.csv": ("1.200;1,300", "'1.200', a whole number or a decimal"),
    "remark.csv": ("layer,expert,n\nabout 0,0,1\n0,1,2\n", "line 2 has the layer 'about 0'"),
    "German commas.csv": ("1.200,30,0,15.500", "'1.200', a whole number or a decimal"),
    "offsets.json": ('{"offs": [1200, 1230]}', "offs.* are no counts"),
    "half ids.json": ('{"expert_ids": [0.5, 1]}', "ids must be whole"),
    "header only.csv": ("expert,tokens\n", "no counts"),
    "far expert.csv": ("expert,tokens\n999999999,1\n", "expert 999999999"),
    "many.csv": ("1,2\n" * 1_500_000, "over 524288 counts"),
    "sparse.json": (json.dumps([{"65535": 1}] * 1000), "over 524288 counts"),
    "large.csv": ("1" * (MAX_LOAD_BYTES + 1), "limit of 8 MiB"),
    "many.json": ("[" + "1," * 4_000_000 + "1]", "over 524288 counts"),
    "empty rows.json": ("[{}]", "no counts"),
    "zero.json": ("[0, 0]", "all zero"),
    "ragged.json": ("[[1, 2], [1]]", "load 2 has 1 experts"),
    "nan.json": ("[1, NaN]", "column 2, is 'nan'"),
    "true.json": ("[1, true]", "column 2, is 'True'"),
    "nothing.json": ('{"num_experts": 8}', "no counts"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_load_file_is_refused(tmp_path, name):
    text, cause = BAD_FILES[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_load_file(tmp_path / name)


def test_an_sglang_dump_gives_the_steps_and_layers_that_had_tokens(tmp_path):
    counts = torch.zeros(5, 3, 4, dtype=torch.int32)
    counts[0, 1:] = torch.tensor([A, B])
    dump = {"rank": 0, "logical_count": counts, "average_utilization_rate_over_window": None}
    torch.save(dump, path := tmp_path / "expert_distribution_recorder_17.5.pt")
    assert read_load_file(path) == [A, B]
    passes = [
        {"rank": 0, "input_ids": [5, 6], "global_physical_count": torch.tensor([record])}
        for record in (A, B)
    ]
    torch.save({"records": passes, "last_physical_to_logical_map": torch.arange(4)[None]}, path)
    assert read_load_file(path) == [A, B]


def test_sglangs_dump_of_each_token_gives_its_counts(tmp_path):
    one_pass = {
        "forward_pass_id": 1,
        "rank": 0,
        "gatherer_key": "primary",
        "forward_mode": 1,
        "input_ids": [5, 6],
        "positions": [0, 1],
        "extend_seq_lens": [2],
        "misc_objects": [],
        "topk_ids_of_layer": torch.full((2, 2, 8), -1, dtype=torch.int32),
        "global_physical_count": torch.tensor([A, B]),
    }
    dump = {"records": [one_pass], "last_physical_to_logical_map": torch.arange(4)[None]}
    torch.save(dump, path := tmp_path / "expert_distribution_recorder_17.5_0.pt")
    assert read_load_file(path) == [A, B]


def test_vllms_completions_give_the_counts_of_each_layer(tmp_path):
    def choice(*tokens):
        np.save(file := io.BytesIO(), np.array(tokens, np.uint8).reshape(-1, 2, 2))
        return {"index": 0, "text": "a", "routed_experts": b64encode(file.getvalue()).decode()}

    first = choice([[0, 0], [1, 2]], [[0, 0], [2, 0]])  # its first layer is dense
    aborted = {"index": 1, "text": "", "routed_experts": None}
    reply = {"id": "cmpl-1", "choices": [first, aborted, choice()], "usage": {"prompt_tokens": 2}}
    (path := tmp_path / "replies.json").write_text(json.dumps(reply))
    assert read_load_file(path) == [[1, 1, 2]]
    path.write_text(json.dumps([reply, {"choices": [choice([[0, 0], [3, 1]])]}]))
    assert read_load_file(path) == [[1, 1, 2, 0], [0, 1, 0, 1]]
    path.write_text(json.dumps({"meta_info": {"routed_experts": b64encode(bytes(64)).decode()}}))
    with pytest.raises(InputError, match=r"replies\.json: routed_experts is not a \.npy"):
        read_load_file(path)


def test_a_long_dump_is_sampled_from_all_its_layers(tmp_path):
    np.save(path := tmp_path / "d.npy", np.ones((1000, 8, 256), int) * np.arange(1, 9)[:, None])
    records = read_load_file(path)
    assert len(records) == MAX_COUNTS // 256
    assert {record[0] for record in records} == set(range(1, 9))


@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (128, 8)])
def test_an_array_of_each_tokens_experts_is_counted_whatever_its_name(tmp_path, experts, top_k):
    layers = [routed_ids(500, experts, top_k, seed=seed) for seed in (1, 2)]
    expected = [np.bincount(ids.ravel(), minlength=experts).tolist() for ids in layers]
    ids = np.stack([np.zeros_like(layers[0]), *layers], axis=1).astype(np.uint8)
    np.save(tmp_path / "load.npy", ids)
    np.savez_compressed(tmp_path / "d.npz", routed_experts=ids, token_ids=np.arange(500))
    assert read_load_file(tmp_path / "load.npy") == read_load_file(tmp_path / "d.npz") == expected


def test_ids_may_be_stacked_by_layer(tmp_path):
    layers = [routed_ids(500, 8, 2, seed=seed) for seed in (1, 2)]
    np.save(path := tmp_path / "expert_ids.npy", np.stack(layers))
    assert read_load_file(path) == [np.bincount(ids.ravel()).tolist() for ids in layers]


def test_a_small_array_needs_a_name_to_tell_counts_from_ids(tmp_path):
    for name in ("d", "counts", "expert_ids"):
        np.save(tmp_path / name, [[1, 2], [2, 0]])
    assert read_load_file(tmp_path / "counts.npy") == [[1, 2], [2, 0]]
    assert read_load_file(tmp_path / "expert_ids.npy") == [[1, 1, 2]]
    with pytest.raises(InputError, match="may hold counts or each token's experts"):
        read_load_file(tmp_path / "d.npy")


@pytest.mark.parametrize("name", ["d.pt", "d.npy", "d.npz"])
def test_no_code_in_a_dump_is_run(tmp_path, name):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    if name == "d.pt":
        torch.save({"logical_count": Trap()}, tmp_path / name)
    else:
        (np.save if name == "d.npy" else np.savez)(tmp_path / name, np.array([Trap()]))
    with pytest.raises(InputError, match="more than arrays"):
        read_load_file(tmp_path / name)
    assert not (tmp_path / "made").exists()


def test_a_dump_that_is_damaged_or_expands_past_the_limit_is_refused(tmp_path):
    torch.save(torch.ones(1).expand(1 << 20, 1 << 20), tmp_path / "wide.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "wide.pt").read_bytes()[:200])
    np.savez_compressed(tmp_path / "packed.npz", np.broadcast_to(np.int8(0), 257 << 20))
    for name, cause in [("wide.pt", "values"), ("cut.pt", "cannot read"), ("packed.npz", "MiB")]:
        with pytest.raises(InputError, match=cause):
            read_load_file(tmp_path / name)


def test_only_a_pt_file_needs_torch(tmp_path):
    np.save(path := tmp_path / "counts.npy", np.arange(8))
    code = (
        "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules));"
        "runpy.run_module('gemmtune', run_name='__main__')"
    )
    command = [sys.executable, "-c", code, "plan", "mixtral", "--load", path]
    ran = subprocess.run(command, check=True, timeout=120, capture_output=True, text=True)
    assert ran.stdout.endswith("False\n")


def test_routing_is_seeded_and_leaves_experts_empty_in_a_small_batch():
    load = routed_load(16, 128, 8)
    assert load == routed_load(16, 128, 8)
    assert (routed_ids(16, 128, 8) != routed_ids(16, 128, 8, seed=1)).any()
    assert sum(load.sizes) == 128
    assert max(load.sizes) <= 16
    assert load.sizes.count(0) > 32


def test_a_synthetic_task_uses_every_row():
    (load,) = synthetic_task(contiguous_site("ragged_m", "bfloat16", 1, 64, 64, 8), 1089).loads
    assert (load.rows, sum(load.sizes), len(load.sizes)) == (1089, 1089, 8)


def test_a_mix_spans_the_recorded_skews_in_any_order():
    records = [[50 + step, 50 - step] for step in range(0, 45, 5)] + [[0, 0]]
    mix = recorded_mix(records, 2, 1000)
    assert [load.sizes for load in mix] == [(550, 450), (700, 300), (850, 150)]
    assert sum(load.weight for load in mix) == pytest.approx(1)
    ties = [[1, 3], [3, 1], [3, 1], [1, 3], [1, 3]]
    assert recorded_mix(ties, 2, 400) == recorded_mix(ties[::-1], 2, 400)


def test_a_record_is_cut_into_the_experts_of_each_rank():
    mix = recorded_mix([[1, 1, 3, 0]], 4, 100, ranks=2)
    assert [load.sizes for load in mix] == [(50, 50), (100, 0)]

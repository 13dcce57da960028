"""Two gloo ranks of SGLang's layer, with tensor parallelism and then with expert parallelism.

It takes a folder. Each rank writes its errors there, by case, and holds `plan` to what it ran.
"""

import json
import multiprocessing
import sys
from importlib import import_module
from pathlib import Path

from gemmtune.runtime import distributed, winners
from support.checkpoints import EXPERTS, HIDDEN
from support.served_plan import assert_plan_is_what_ran, config_of
from support.sglang_layers import GptOss, Model, join, load_engine

FORMS = {"bfloat16": None, "block FP8": "block", "per-channel FP8": "channel"}
EP_SIZES = {"tp": 1, "ep": 2}
OPTIONS = {"plain": {}, "shared": {"shared": 1, "routed_scale": 2.5}}


def run_rank(folder, split, rank):
    join(folder / split, rank, 2, ep_size=EP_SIZES[split])
    assert distributed.member() is None  # so no rank waits for another's kernels
    seen = {}
    for form in FORMS:
        for name, options in OPTIONS.items():
            model = Model(form, **options)
            winners.clear()

            def run(x, ids, weights, model=model):
                if model.shared:  # every rank holds it, so SGLang's router divides its weight
                    weights[:, -1] /= EP_SIZES[split]
                return model.run(x, ids, weights)

            seen[f"{form}, {name}"] = model.error(run=run), model.layer.w2_weight.shape
            config = config_of(HIDDEN, model.inner, EXPERTS, model.top_k, FORMS[form], model.shared)
            assert_plan_is_what_ran("sglang", config, 2, EP_SIZES[split], bool(model.shared))
    packed = GptOss(runner="auto" if split == "ep" else "triton_kernel")
    winners.clear()
    seen["MXFP4"] = packed.error(), packed.layer.w2_weight.shape
    packed.assert_planned_for("sglang", 2, EP_SIZES[split])
    (folder / f"{split}-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    load_engine()  # once, since the imports take far longer than the layers
    import_module("sglang.srt.models.gpt_oss")
    start = multiprocessing.get_context("fork").Process
    for split in EP_SIZES:
        ranks = [
            start(target=run_rank, args=(Path(sys.argv[1]), split, rank), daemon=True)
            for rank in range(2)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
            assert rank.exitcode == 0

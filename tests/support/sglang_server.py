"""A whole SGLang engine on a CPU, which continues a prompt with a small model.

It takes a folder that holds the model, and writes the tokens and their log-probabilities there.
"""

import json
import sys
import time
from pathlib import Path

from support.sglang_layers import open_to_cpu

PROMPT, NEW_TOKENS = [5, 6, 7, 8, 9], 4

if __name__ == "__mp_main__":  # the engine's own processes, before they load the plugins
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod as Method
    from sglang.srt.layers.rotary_embedding import base

    open_to_cpu()
    Method.apply, base._is_cpu = Method.forward_cuda, True

if __name__ == "__main__":
    import sglang

    from gemmtune.runtime.tally import LONGEST_GAP_S

    engine = sglang.Engine(
        model_path=sys.argv[1],
        device="cpu",
        dtype="float16",
        skip_tokenizer_init=True,
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        max_total_tokens=512,
        disable_overlap_schedule=True,
        nccl_port=1,  # never bound, with a file as the store; SGLang would look for a free one
    )
    greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    reply = engine.generate(input_ids=PROMPT, sampling_params=greedy, return_logprob=True)
    Path(sys.argv[1], "reply.json").write_text(json.dumps(reply["meta_info"]))
    time.sleep(2 * LONGEST_GAP_S)  # SGLang kills its workers, which lose their last seconds
    engine.shutdown()

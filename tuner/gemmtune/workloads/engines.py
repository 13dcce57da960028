"""How vLLM and SGLang run a model's experts, and the sites that their plugins then run."""

VLLM_CAPTURE_SIZES = (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16))

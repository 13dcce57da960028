"""The engines' entry points. Each of their processes calls one, whether gemmtune is on or not."""

from gemmtune.integrations.faults import or_stock
from gemmtune.integrations.serving.switch import is_on


def vllm() -> None:
    """The entry point in `vllm.general_plugins`."""
    with or_stock("vLLM"):
        if is_on():
            from gemmtune.integrations.serving.vllm_hook import install

            install()


def sglang() -> None:
    """The entry point in `sglang.srt.plugins`."""
    with or_stock("SGLang"):
        if is_on():
            from gemmtune.integrations.serving.sglang_hook import install

            install()

"""An expert layer as a checkpoint holds it, and an fp32 loop to hold a serving engine's to."""

import dataclasses

import torch
import torch.nn.functional as F

HIDDEN, EXPERTS, TOKENS = 256, 4, 7

# No usage statistics, no hub, and no search for this host's address, which dials a public one.
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TRANSFORMERS_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

# The rows and the depth that share a scale, where None is all of them.
BLOCKS = {"block FP8": (128, 128), "per-channel FP8": (1, None), "per-tensor FP8": (None, None)}
FORMS = ("bfloat16", "float16", *BLOCKS)


def swiglu(h):
    gate, up = h.chunk(2, 1)
    return F.silu(gate) * up


def compressed_tensors_config(form):
    """The `quantization_config` of a checkpoint with a scale for each channel or tensor."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    of_weights, of_tokens = ("channel", "token") if "channel" in form else ("tensor", "tensor")
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": of_weights, "dynamic": False},
        "input_activations": fp8 | {"strategy": of_tokens, "dynamic": True},
    }
    return {"format": "float-quantized", "config_groups": {"all": group}, "ignore": []}


@dataclasses.dataclass
class Checkpoint:
    """A whole layer. An engine's subclass has `run(x, ids, weights)`."""

    form: str = "bfloat16"
    activate: object = swiglu
    top_k: int = 2
    inner: int = 256
    gain: float = 1.0  # of the first product
    gated: bool = True
    biased: bool = False
    shared: int = 0  # fused experts that every token takes
    on_input: bool = False  # the routing weights multiply the tokens
    routed_scale: float = 1.0

    def __post_init__(self):
        self.random = torch.Generator().manual_seed(0)
        self.dtype = torch.float16 if self.form == "float16" else torch.bfloat16
        count, names = EXPERTS + self.shared, ("w1", "w3") if self.gated else ("w1",)
        self.shards = {name: self._weights(count, self.inner, HIDDEN, self.gain) for name in names}
        self.shards["w2"] = self._weights(count, HIDDEN, self.inner, 1 / self.gain)
        if self.form == "per-tensor FP8":  # or the loader would quantise one of the two again
            self.shards["w3"] = self.shards["w3"][0], self.shards["w1"][1]
        widths = len(names) * self.inner, HIDDEN
        biases = [self._normal(count, n).to(self.dtype).float() for n in widths]
        self.biases = biases if self.biased else None

    def _normal(self, *shape):
        return torch.randn(shape, generator=self.random)

    def _weights(self, count, n, k, gain):
        """Values and scales. The scales differ up to fourfold, so a misplaced one shows."""
        values = self._normal(count, n, k)
        if self.form not in BLOCKS:
            return (values * gain / k**0.5).to(self.dtype), None
        rows, depth = BLOCKS[self.form]
        shape = count, n // (rows or n), k // (depth or k)
        scale = 4 ** torch.rand(shape, generator=self.random) * gain / (128 * k**0.5)
        return (64 * values).to(torch.float8_e4m3fn), scale

    def load_into(self, layer):
        """Fill an engine's layer through its own loader, which takes this rank's part."""
        for name, parameter in layer.named_parameters():
            if "bias" in name:
                parameter.data.copy_(self.biases[name.startswith("w2")])
                continue
            for shard, (values, scale) in self.shards.items():
                if (shard == "w2") == name.startswith("w2"):
                    for expert, part in enumerate(scale if "scale" in name else values):
                        part = part.squeeze() if part.numel() == 1 else part
                        parameter.weight_loader(parameter, part, name, shard, expert)
        layer.quant_method.process_weights_after_loading(layer)

    def inputs(self, tokens=TOKENS):
        """Tokens, ids and routing weights. The last token is padding, as is one more choice."""
        weights, ids = self._normal(tokens, EXPERTS).softmax(1).topk(self.top_k)
        if self.shared:
            ids, weights = F.pad(ids, (0, 1), value=EXPERTS), F.pad(weights, (0, 1), value=0.4)
        if tokens > 2:
            ids[-1] = ids[1, 0] = -1
        return self._normal(tokens, HIDDEN).to(self.dtype), ids.int(), weights

    def looped(self, x, ids, weights):
        """The whole layer in fp32, an expert at a time."""
        full = {}
        for name, (values, scale) in self.shards.items():
            full[name] = values.float()
            if scale is not None:
                full[name] *= F.interpolate(scale[None], size=values.shape[1:])[0]
        down = full.pop("w2")
        result = torch.zeros(x.shape)
        for expert, first in enumerate(torch.cat(list(full.values()), 1)):
            tokens, choices = (ids == expert).nonzero().unbind(1)
            weight = weights[tokens, choices, None]
            biases = [bias[expert] for bias in self.biases] if self.biases else [None, None]
            h = F.linear(x[tokens].float(), first, biases[0])
            y = F.linear(self.activate(h * weight if self.on_input else h), down[expert], biases[1])
            result.index_add_(0, tokens, y if self.on_input else y * weight)
        return result * self.routed_scale

    def error(self, tokens=TOKENS, run=None):
        """The worst token's relative error, as a share of what this format's rounding allows."""
        x, ids, weights = self.inputs(tokens)
        expected = self.looped(x, ids, weights)
        found = (run or self.run)(x, ids, weights)
        assert (found.shape, found.dtype) == (x.shape, x.dtype)
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        allowed = {"bfloat16": 0.01, "MXFP4": 0.01, "float16": 0.002}.get(self.form, 0.08)
        return errors.max().item() / allowed

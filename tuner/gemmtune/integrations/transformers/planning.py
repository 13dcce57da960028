"""Turns a model's config into its weights, from the modules that transformers builds for it."""

import contextlib
from typing import Any

from gemmtune.core.errors import InputError, UnsupportedError
from gemmtune.integrations.transformers.loading import ignoring_experts
from gemmtune.integrations.transformers.meta_model import meta_model
from gemmtune.workloads import hf_config
from gemmtune.workloads.configs import config_weights, planned, quantisation_of
from gemmtune.workloads.options import PlanOptions
from gemmtune.workloads.quantisation import Quantisation
from gemmtune.workloads.weights import Weights, weights_document

_NAMED = 6  # of the modules in a warning


def resolved(document: Any, options: PlanOptions) -> Any:
    """A source in which a config that names its `model_type` has become that model's weights.

    If transformers cannot build the model, they come from the config's keys, and a warning says so.
    """
    if not isinstance(document, dict) or not hf_config.is_config(document):
        return document
    with contextlib.suppress(UnsupportedError, hf_config.MissingKeyError):
        hf_config.read_config(document)  # a bad value is refused before anything is built
    config = hf_config.as_saved(document)
    if not isinstance(config.get("model_type"), str):
        return document
    try:
        weights, notes = _from_modules(config, options)
    except UnsupportedError as cause:
        try:
            weights, notes = config_weights(document, options)
        except InputError as error:
            raise type(error)(f"{cause}, and {error}") from None
        notes[0] = f"{cause}, so {notes[0]}"
    planned(weights, notes, options)
    return weights_document(weights)


def _from_modules(document: dict[str, Any], options: PlanOptions) -> tuple[Weights, list[str]]:
    """The weights of the model's own modules, and what to warn of."""
    dtype, stated = options.dtype or hf_config.dtype_of(document), None
    quantisation, notes = quantisation_of(document, options)
    if quantisation and quantisation.method == "fp8":
        stated = hf_config.stated(document, "quantization_config")
    model = meta_model(document, dtype, stated)
    if experts := ignoring_experts(model):
        raise UnsupportedError(f'{experts} ignores experts_implementation="gemmtune"')
    if key := hf_config.defaulted_size(document, model.config.get_text_config().to_dict()):
        raise UnsupportedError(f"transformers would use a default for {key}")

    from gemmtune.integrations.transformers.modules import ModuleReader

    reader = ModuleReader(model, dtype, quantisation)
    weights = reader.weights()
    if not weights.experts and not weights.dense:
        raise UnsupportedError("the model's modules have no GEMM of a known kind")
    latent = hf_config.expert_hidden(document)
    if latent and weights.experts and all(it.hidden != latent for it in weights.experts):
        raise UnsupportedError(f"transformers' experts lack the config's input width, {latent}")
    notes += [*reader.notes, *_format_notes(weights, quantisation)]
    if reader.left_out:
        notes.append(f"the plan leaves out the weights of {_some(reader.left_out)}")
    if reader.unsplit and options.tp > 1:
        notes.append(f"--tp is assumed not to split {_some(reader.unsplit)}")
    return weights, notes


def _format_notes(weights: Weights, quantisation: Quantisation | None) -> list[str]:
    is_compressed = quantisation is not None and quantisation.method == "compressed_tensors"
    if is_compressed and any(it.scaling for it in weights.experts):
        return [
            "this plan is for the FP8 weights, but transformers dequantises compressed-tensors' "
            f"experts as it loads them: for that, plan with --dtype {weights.dtype}"
        ]
    return []


def _some(names: dict[str, None]) -> str:
    more = len(names) - _NAMED
    return ", ".join(list(names)[:_NAMED]) + f" and {more} more" * (more > 0)

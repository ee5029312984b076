"""LoRA and bottleneck adapters: small weights beside a dense layer's kernel, which it applies."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from annotated_types import Ge
from flax import traverse_util

from pretrain.errors import UserError
from pretrain.training.paths import pattern
from pretrain.training.task import Params

ATTACHED = "/(lora|adapter)/"


@dataclass(frozen=True)
class LoRASettings:
    rank: Annotated[int, Ge(0)] = 0
    """Above 0, train a low-rank change of each matrix in the blocks, and freeze the backbone."""
    targets: str = ""
    """A pattern for the matrices that get one, such as 'query|value'. By default all."""


@dataclass(frozen=True)
class AdapterSettings:
    size: Annotated[int, Ge(0)] = 0
    """Above 0, train a bottleneck this wide after each attention and MLP; freeze the backbone."""


def attach(params: Params, lora: LoRASettings, adapters: AdapterSettings, key: Any) -> Params:
    """`params` with attachments that change nothing yet."""
    flat = traverse_util.flatten_dict(params, sep="/")

    def bottleneck(path: str, layers: int, inputs: int, size: int, outputs: int) -> None:
        own = jax.random.fold_in(key, zlib.crc32(path.encode()))
        flat[f"{path}/narrow"] = jax.random.normal(own, (layers, inputs, size)) * inputs**-0.5
        flat[f"{path}/widen"] = jnp.zeros((layers, size, outputs))

    if lora.rank:
        if not (found := list(_dense_layers(flat, pattern(lora.targets, "--lora.targets")))):
            which = f"--lora.targets {lora.targets} matches" if lora.targets else "LoRA finds"
            raise UserError(f"{which} no matrix in the blocks.")
        for path, (layers, inputs, outputs) in found:
            bottleneck(f"{path}/lora", layers, inputs, lora.rank, outputs)
    if adapters.size:
        if not (found := list(_dense_layers(flat, re.compile("/(output|down)$")))):
            raise UserError("Adapters follow an attention or an MLP, and this model has neither.")
        for path, (layers, _, width) in found:
            bottleneck(f"{path}/adapter", layers, width, adapters.size, width)
            flat[f"{path}/adapter/inner_shift"] = jnp.zeros((layers, adapters.size))
            flat[f"{path}/adapter/shift"] = jnp.zeros((layers, width))
    return traverse_util.unflatten_dict(flat, sep="/")


def merge_lora(params: Any) -> Any:
    """The same function with plain kernels."""
    if not isinstance(params, dict):
        return params
    if "lora" not in params:
        return {name: merge_lora(part) for name, part in params.items()}
    merged = dict(params)
    lora = merged.pop("lora")
    change = jnp.matmul(lora["narrow"], lora["widen"], precision="highest")
    return merged | {"kernel": params["kernel"] + change}


def _dense_layers(flat: dict[str, Any], wanted: re.Pattern[str]) -> Iterator[tuple[str, Any]]:
    for path, leaf in flat.items():
        layer, _, name = path.rpartition("/")
        if "layers/" in path and name == "kernel" and wanted.search(layer):
            yield layer, leaf.shape

"""`pretrain embed`."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

import numpy as np

from pretrain import settings
from pretrain.data.labelled import TextColumn, read_texts
from pretrain.errors import UserError
from pretrain.files import Location, PathLike, full_path, new_file
from pretrain.model import Model
from pretrain.models.compute import Compute
from pretrain.saved import open_model
from pretrain.tasks import Tuning
from pretrain.tasks.base import Prediction
from pretrain.tasks.embed import Embed
from pretrain.training.plan import ComputeSettings, Count
from pretrain.use import Use


@dataclass(frozen=True)
class Embedding(TextColumn):
    pooling: Literal["mean", "first", "last", "none"] = "mean"
    """Which states make a text's vector. With none, each token gets its own."""
    layer: int = -1
    """0 is the embeddings, and -1 the model's output, which for ELMo is its mix of layers."""
    normalise: bool = False
    """Scale each vector to length 1, so that a dot product is a cosine."""
    seq_len: Count | None = None
    """Most tokens of a text. By default the model's positions, up to 512."""
    compute: ComputeSettings = ComputeSettings()


def embed(model: Model | PathLike, data: Any, out: PathLike | None = None, **changes: Any) -> Any:
    """Vectors for the lines or records of a file, or for a list of texts.

    The result is an array `[texts, width]`. With `pooling="none"` it is a dict for each text, with
    its `tokens`, their `offsets` and their `vectors`. With `out` it is written there instead.
    """
    wanted = settings.changed(Embedding(), changes)
    target = None if out is None else full_path(out)
    if target and target.suffix != ".npy":
        raise UserError(f"--out names a new .npy file, not {out}.")
    model = open_model(model)
    results, width = _embedded(model, data, wanted), model.recipe.model.width
    if target:
        return _write(results, target, width, per_token=wanted.pooling == "none")
    if wanted.pooling == "none":
        return list(results)
    return np.concatenate([np.zeros((0, width), np.float32), *(r["vectors"] for r in results)])


def _embedded(model: Model, data: Any, wanted: Embedding) -> Iterator[Prediction]:
    depth, layer = model.recipe.model.layers, wanted.layer
    if not -depth - 1 <= layer <= depth:
        raise UserError(f"--layer is from 0 to {depth}, or counts back from -1. It is {layer}.")
    # A decoder that was never finetuned has not seen any marks around a text.
    frame = (model.tuning and model.tuning.frame) or model.recipe.backbone().frame
    reading = Tuning(
        seq_len=wanted.seq_len,
        compute=wanted.compute,
        frame="none" if frame == "gpt" and not model.tuning else frame,
        prompt_tokens=model.tuning.prompt_tokens if model.tuning else 0,
    )

    def task(compute: Compute) -> Embed:
        return Embed(
            reading,
            model.recipe.backbone(compute),
            model.tokenizer,
            layer=None if layer == -1 else layer % (depth + 1),
            pooling=None if wanted.pooling == "none" else wanted.pooling,
        )

    use = Use.at(model, task, None, key=wanted)
    for result in use.predict(read_texts(data, wanted), "texts", Counter()):
        if wanted.normalise:
            lengths = np.linalg.norm(result["vectors"], axis=1, keepdims=True)
            result["vectors"] /= lengths.clip(1e-12)
        yield result


def _write(results: Iterable[Prediction], target: Location, width: int, *, per_token: bool) -> None:
    """Tokens' vectors follow one another, and a JSONL file beside them says whose they are."""
    with ExitStack() as stack:
        file, rows = stack.enter_context(new_file(target)), 0
        index = stack.enter_context(new_file(target.with_suffix(".jsonl"))) if per_token else None
        _header(file, 0, width)
        for result in results:
            vectors = result.pop("vectors")
            file.write(vectors.astype("<f4").tobytes())
            if index:
                index.write(
                    json.dumps({"row": rows, **result}, ensure_ascii=False).encode() + b"\n"
                )
            rows += len(vectors)
        file.seek(0)
        _header(file, rows, width)


def _header(file: BinaryIO, rows: int, width: int) -> None:
    """NumPy leaves room in it for the number of rows to grow."""
    fields = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, fields)

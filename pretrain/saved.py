"""MODEL: a run, one of its checkpoints, an export, a Hugging Face folder or id, or vectors."""

import base64
import logging
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax

from pretrain.data.tokenizer import Tokenizer
from pretrain.declared import check_sizes, more_than_stored
from pretrain.errors import UserError
from pretrain.files import UPLOADING, Location, PathLike, full_path, refuse_pointer
from pretrain.hf import folder as hf_folder
from pretrain.hf import weights as hf_weights
from pretrain.hf.heads import head_of
from pretrain.hf.hub import find_folder, on_disk
from pretrain.hf.layout import root, within
from pretrain.hosts import stay_alone
from pretrain.model import Model
from pretrain.recipes import from_json
from pretrain.recipes.base import size_of
from pretrain.recipes.vectors import VectorsRecipe
from pretrain.run import FROZEN_FOLDER, Run
from pretrain.tasks import tuning_from_json
from pretrain.training import checkpoint
from pretrain.training.frozen import joined
from pretrain.training.plan import ComputeSettings, MeshSettings
from pretrain.training.runtime import set_up_jax
from pretrain.training.sharding import host_mesh, place, shardings_of, with_shardings
from pretrain.training.task import Params
from pretrain.transfer.sharing import Apart, shared

log = logging.getLogger(__name__)

_OF_A_FOLDER = re.compile(r"config\.json|.*\.safetensors(\.index\.json)?|pytorch_model.*\.bin")


def open_model(model: Model | PathLike) -> Model:
    """Finds a model. Its parameters are read when they are first needed."""
    if isinstance(model, Model):
        return model
    stay_alone()
    set_up_jax()
    folder = find_folder(model) or full_path(model)
    if (folder / UPLOADING).exists():
        raise UserError(f"The export to {model} has not finished. Run it again.")
    if (run := Run(folder)).exists:
        if (latest := checkpoint.latest_checkpoint(run.checkpoints)) is None:
            raise UserError(f"The run {model} has not saved a checkpoint yet.")
        manifest = checkpoint.read_manifest(latest)
        with checkpoint.interpreting(latest):
            best = manifest.get("standing", {}).get("step")
        return _from_checkpoint(run.checkpoints / str(best) if best else latest)
    if checkpoint.is_checkpoint(folder):
        return _from_checkpoint(folder)
    if (folder / hf_folder.CONFIG_FILE).is_file():
        return _from_hf(on_disk(folder))
    if folder.is_file() and _OF_A_FOLDER.fullmatch(folder.name):
        raise UserError(f"{model} is only a part of a model. Name the folder that it is in.")
    if folder.is_file() and (vectors := _from_vectors(folder)):
        return vectors
    fault = "is none of these" if folder.exists() else "does not exist"
    raise UserError(
        "A model is a run folder, a checkpoint, a Hugging Face model or a file of word vectors."
        f" {model} {fault}."
    )


def _from_vectors(file: Location) -> Model | None:
    from pretrain.vector_files import read_table  # Importing Numba takes a while.

    refuse_pointer(file)
    if (found := read_table(file)) is None:
        return None
    tokenizer, params = found[0], {"token_table": found[1]}

    def restore(shapes: Params) -> Params:
        return jax.tree.map(place, params, shardings_of(shapes))

    return Model(VectorsRecipe.of(*found[1].shape), tokenizer, restore, parts=frozenset(params))


def _from_checkpoint(folder: Location) -> Model:
    manifest = checkpoint.read_manifest(folder)
    if "recipe" not in manifest:
        raise UserError(f"{folder} is only a part of a model. Name the run that it is in.")
    with checkpoint.interpreting(folder):
        recipe = from_json(manifest["recipe"])
        tokenizer = Tokenizer.from_bytes(base64.b64decode(manifest["tokenizer"]))
        tuning = tuning_from_json(manifest["tuning"]) if "tuning" in manifest else None
        parts = frozenset(manifest["parts"]) if "parts" in manifest else None
    # How it was run says nothing about the devices that it is opened on.
    recipe = replace(recipe, mesh=MeshSettings(), compute=ComputeSettings())
    beside = _frozen_beside(folder, manifest["frozen"]) if "frozen" in manifest else None
    trained = checkpoint.stored_shapes(folder)
    frozen = checkpoint.stored_shapes(beside) if beside else {}
    check_sizes(folder, recipe, tuning, stored := size_of(trained) + size_of(frozen))

    saved = Model(recipe, tokenizer, partial(checkpoint.restore_params, folder), tuning, parts)
    if getattr(tuning, "own_head", None):
        head = joined(trained, {"whole": frozen.get("whole", {})}).get("head", {})
        saved = replace(saved, head_shapes=head)
    if beside:
        read_apart = partial(_read_apart, folder, beside, manifest["frozen"], saved)
        saved = replace(saved, _read_apart=read_apart)
    model = replace(saved, tuning=tuning and tuning.finished())
    if size_of(model.shapes()) > stored:
        raise more_than_stored(folder, stored)
    return model


def _frozen_beside(folder: Location, checksum: int) -> Location:
    """The checkpoints of a run hold what it trains, and share one copy of the rest."""
    beside = folder.parent.parent / FROZEN_FOLDER
    manifest = checkpoint.read_manifest(beside) if checkpoint.is_checkpoint(beside) else {}
    if manifest.get("checksums") != {"params": checksum}:
        raise UserError(
            f"{folder} holds only what was trained, and the rest belongs in {beside}. Keep a run's"
            " folder together, or write a whole model with pretrain export."
        )
    return beside


def _read_apart(folder: Location, beside: Location, frozen_checksum: int, saved: Model) -> Apart:
    assert saved.tuning
    parts = jax.eval_shape(saved.tuning.freezing(saved.recipe.vocab_size), saved.shapes())
    trained, frozen = (with_shardings(part, host_mesh()) for part in parts)
    rest = shared(frozen_checksum, frozen, partial(checkpoint.restore_params, beside))
    return Apart(checkpoint.restore_params(folder, trained), rest)


def _from_hf(folder: Path) -> Model:
    found = hf_folder.read(folder)
    try:
        recipe = from_json(found.settings)
    except UserError as error:
        raise UserError(f"The model in {folder} is not supported: {error}") from error
    check_sizes(folder, recipe, found.tuning, sum(each.size for each in found.tensors.values()))
    tokenizer = Tokenizer.load(folder)
    if tokenizer.vocab_size > recipe.vocab_size:
        raise UserError(
            f"The tokenizer in {folder} has {tokenizer.vocab_size} tokens, and its model only"
            f" {recipe.vocab_size}."
        )
    layout, names = found.layout, found.layout.names(recipe.module())
    left_out = found.other_head(names)

    def restore(shapes: Params) -> Params:
        return model.task().imported(reader(shapes)) if head else reader(shapes)

    model = Model(recipe, tokenizer, restore, found.tuning)
    if head := head_of(layout, found.tuning):
        model = replace(model, recipe=recipe.for_tasks())
        # Finetuning leaves the pretraining heads in some files.
        body = within(names, recipe.backbone().body)
        left_out = {root(layout.bare(name)) for name in names.keys() - body.keys()}
        names = body | head.names
    elif not found.tuning:
        parts = frozenset({*recipe.backbone().body, *found.groups(names)} & {*recipe.shapes()})
        if left_out or len(parts) < len(recipe.shapes()):
            model = replace(model, parts=parts, other_head=found.architecture if left_out else None)
    reader = hf_weights.Reader(folder, found.tensors, layout, names, model.shapes(), left_out)
    if model.other_head:
        log.info("Leaving out the head of %s: %s", model.other_head, ", ".join(sorted(left_out)))
    return model

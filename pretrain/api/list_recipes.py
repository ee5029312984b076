"""`pretrain recipes`. The name `pretrain.recipes` is the package's that defines them."""

from collections.abc import Iterator
from typing import Any

from pretrain.errors import UserError
from pretrain.recipes import RECIPES
from pretrain.recipes.base import size_of


def list_recipes(start: str = "") -> Iterator[dict[str, Any]]:
    """The name, shape and main settings of each recipe whose name has this `start`."""
    if not (names := [name for name in RECIPES if name.startswith(start.lower())]):
        kinds = dict.fromkeys(name.rpartition("-")[0] for name in RECIPES)
        raise UserError(f"No recipe starts with {start}. They start with {', '.join(kinds)}.")
    return map(_described, names)


def _described(name: str) -> dict[str, Any]:
    recipe = RECIPES[name]
    return {
        "name": name,
        "family": recipe.family,
        "layers": recipe.model.layers,
        "width": recipe.model.width,
        "parameters": size_of(recipe.shapes()),
        "vocab_size": recipe.vocab_size,
        "seq_len": recipe.seq_len,
        "batch_size": recipe.batch_size,
        "learning_rate": recipe.learning_rate,
        "optimizer": recipe.optimizer.name,
    }

"""Finds a recipe by its name, or in a config file."""

import difflib
import json
from typing import Any

from pretrain import settings
from pretrain.data.side_files import read_config
from pretrain.errors import UserError
from pretrain.files import PathLike, full_path
from pretrain.recipes import bert, elmo, gpt, modern, t5, xlnet
from pretrain.recipes.base import Recipe
from pretrain.recipes.vectors import VectorsRecipe

__all__ = ["FAMILIES", "RECIPES", "Recipe", "find_recipe", "from_json"]

RECIPES: dict[str, Recipe] = {
    name: recipe
    for kind in (gpt, bert, xlnet, t5, modern, elmo)
    for name, recipe in kind.RECIPES.items()
}
FAMILIES = {recipe.family: RECIPES[f"{recipe.family}-mini"] for recipe in RECIPES.values()}
"""For each family, the recipe that supplies whatever a config file leaves out."""
FAMILIES[VectorsRecipe.family] = VectorsRecipe.of(1, 1)


def find_recipe(recipe: Recipe | PathLike, changes: dict[str, Any]) -> Recipe:
    """A recipe by its name or from a config file, with some of its settings changed."""
    if not isinstance(recipe, Recipe):
        recipe = RECIPES.get(str(recipe)) or _from_file(recipe)
    settings.refuse_others(recipe.family, FAMILIES, changes)
    # A length that is given replaces the recipe's, in whichever unit that was.
    unset = {"steps": None, "epochs": None} if changes.keys() & {"steps", "epochs"} else {}
    return settings.changed(recipe, unset | changes)


def from_json(saved: dict[str, Any]) -> Recipe:
    """The reverse of `to_json`."""
    changes = dict(saved)
    if (family := changes.pop("family", None)) not in list(FAMILIES):
        raise UserError(f'"family" is one of {", ".join(FAMILIES)}, not {json.dumps(family)}.')
    return settings.changed(FAMILIES[family], changes)


def _from_file(path: PathLike) -> Recipe:
    if not (file := full_path(path)).is_file():
        close = " or ".join(difflib.get_close_matches(str(path), RECIPES, 3))
        hint = f" Did you mean {close}?" if close else ""
        raise UserError(
            f"{path} is neither a recipe nor a config file.{hint} See pretrain recipes."
        )
    try:
        return from_json(read_config(file))
    except (ValueError, TypeError, UserError) as error:
        raise UserError(f"{path} is not a config file: {error}") from error

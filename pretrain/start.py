"""`--init`: a run that starts from a trained model rather than from random weights."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from pretrain import hosts, settings
from pretrain.data.side_files import read_words
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.files import PathLike
from pretrain.model import Model
from pretrain.recipes import Recipe
from pretrain.saved import open_model
from pretrain.teacher import thinned, thinned_recipe
from pretrain.training.checkpoint import checksum
from pretrain.training.paths import map_with_path
from pretrain.training.sharding import place
from pretrain.training.step import State, Trainer

log = logging.getLogger(__name__)

# These are a choice of how to train. The rest of a model's config is what its weights mean.
_FREE = ("model.dropout", "model.attention_dropout")


def check_sources_of_tokens(
    recipe: Recipe, init: PathLike | None, tokenizer: PathLike | None, add_words: PathLike | None
) -> None:
    if init and tokenizer:
        raise UserError("--init brings its own tokenizer. Leave --tokenizer out.")
    if recipe.split_chinese and (init or tokenizer):
        raise UserError("--split-chinese is for training a tokenizer, and one is given already.")
    if add_words and not init:
        raise UserError("--add-words extends the vocabulary of the model that --init names.")
    if recipe.take_layers and not init:
        raise UserError("--take-layers chooses among those of the model that --init names.")


@dataclass(frozen=True)
class Start:
    name: str
    model: Model
    tokenizer: Tokenizer
    """The model's, with any added words."""

    @classmethod
    def find(cls, init: PathLike, words: PathLike | None, encoding: str = "utf-8") -> "Start":
        model = open_model(init)
        if model.tuning and (model.tuning.adapters.size or model.tuning.prompt_tokens):
            raise UserError(f"Pretraining has no place for the adapters or the prompt of {init}.")
        tokenizer = model.tokenizer
        if words:
            tokenizer = tokenizer.with_words(read_words(words, encoding))
            log.info("Added %d tokens", tokenizer.vocab_size - model.tokenizer.vocab_size)
        return cls(Path(init).name, model, tokenizer)

    def adapt(self, recipe: Recipe, changes: dict[str, Any]) -> Recipe:
        """The recipe with the model's architecture. `changes` are what the user asked for."""
        old = thinned_recipe(self.model.recipe, recipe.take_layers)
        # Without a head, nothing says which of ELECTRA's two networks a body was.
        is_body = getattr(old.model, "variant", "") == recipe.family == "electra"
        if old.family != recipe.family and (not is_body or "token_head" in self.model.shapes()):
            raise UserError(f"--init {self.name} is a {old.family} model, not {recipe.family}.")
        # A discriminator that comes alone gets the recipe's generator.
        taken = {
            name: value
            for name, value in settings.values(old).items()
            if name.startswith("model.") and name not in _FREE
            if (name, value) != ("model.generator_width", 0)
        }
        taken["vocab_size"] = max(old.vocab_size, self.tokenizer.vocab_size)
        asked = settings.values(recipe)
        for name in taken.keys() & settings.flatten(changes).keys():
            if asked[name] != taken[name]:
                raise UserError(f"{settings.flag(name)} is {taken[name]} in --init {self.name}.")
        positions = max(old.positions, recipe.positions)
        return replace(settings.changed(recipe, taken), max_length=positions)

    def loader(self, trainer: Trainer, layers: Sequence[int] | None = None) -> Callable[[], State]:
        """Reads the model now. The result puts its weights in the place of fresh ones."""
        params = thinned(self.model, layers).params_on_host()
        hosts.agree({"the checksum of --init": checksum(params)})
        known = traverse_util.flatten_dict(jax.device_get(params), sep="/")

        def load() -> State:
            fresh, new_parts = trainer.init(), set()

            def take(path: str, leaf: jax.Array) -> jax.Array:
                if path not in known:
                    new_parts.add(path.partition("/")[0])
                    return leaf
                return place(self._grown(path, known[path], len(leaf)), leaf.sharding)

            params = map_with_path(take, fresh.params)
            if new_parts:
                names = " and ".join(sorted(new_parts)).replace("_", " ")
                log.warning("%s has no %s, which will start from random weights.", self.name, names)
            return fresh._replace(params=params)

        return load

    def _grown(self, path: str, array: np.ndarray, rows: int) -> np.ndarray:
        if path.endswith("position_table"):
            # Repeating what was learnt keeps neighbours as related at new places as at old ones.
            offset = getattr(self.model.recipe.model, "position_offset", 0)
            return np.concatenate(
                [array[:offset], np.resize(array[offset:], (rows - offset, array.shape[1]))]
            )
        if path.endswith(("token_table", "output_table", "token_bias")):
            # A new word starts as the mean of the pieces that used to spell it.
            old = self.model.tokenizer
            added = self.tokenizer.added_pieces(old) if self.tokenizer is not old else []
            means = [array[pieces].mean(0) if pieces else array.mean(0) for pieces in added]
            new = np.array(means, array.dtype).reshape(-1, *array.shape[1:])
            return np.concatenate(
                [array[: old.vocab_size], new, array[self.tokenizer.vocab_size :]]
            )
        return array

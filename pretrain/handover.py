"""From a trained model to the start of a finetuning run: what is kept, grown and drawn anew."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from pretrain import settings
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.model import Model
from pretrain.recipes import Recipe
from pretrain.tasks import TASKS, Problem, Tuning
from pretrain.training.task import Params

log = logging.getLogger(__name__)

_NOISE = 0.02


@dataclass(frozen=True)
class Handover:
    model: Model
    recipe: Recipe
    """The backbone, with the run's dropout and any new tokens."""
    tokenizer: Tokenizer
    task: Problem
    """Computing in float32, and not yet fitted to the examples."""

    @classmethod
    def of(cls, model: Model, tuning: Tuning, head: Callable[..., Any] | None) -> "Handover":
        recipe, tokenizer, old = model.recipe.for_tasks(), model.tokenizer, model.tuning
        if tuning.prompt_tokens and not recipe.backbone().takes_prompts:
            raise UserError(f"--prompt-tokens is for transformers, and not for {recipe.family}.")
        if (tuning.frame or recipe.backbone().frame) == "gpt":
            tokenizer = tokenizer.with_roles()
        size = max(recipe.vocab_size, tokenizer.vocab_size) + tuning.prompt_tokens
        first_new = model.tokenizer.vocab_size if tokenizer is not model.tokenizer else None
        tuning = replace(tuning, new_tokens=size - (first_new or recipe.vocab_size))
        if old and (old.adapters.size or old.prompt_tokens):
            _check_same_additions(old, tuning)
            size, tuning = recipe.vocab_size, replace(tuning, new_tokens=old.new_tokens)
        if head and not hasattr(head, "__name__"):
            raise UserError("`head` is a Flax module's class, such as Head and not Head(...).")
        if head and hasattr(tuning, "own_head"):
            tuning = settings.changed(tuning, {"own_head": head.__name__})
        rates = {"dropout": tuning.dropout, "attention_dropout": tuning.attention_dropout}
        recipe = settings.changed(recipe, {"vocab_size": size, "model": rates})
        task = TASKS[tuning.family](tuning, recipe.backbone(), tokenizer, head)
        task.check_backbone()
        return cls(model, recipe, tokenizer, task)

    def with_old_head(self, task: Problem, given: Tuning) -> Problem:
        """The fitted task with the model's meaning of each output, if its labels are the same."""
        old, new = self.model.tuning, task.settings
        if not old or old.family != new.family or not task.suits_head(old):
            return task
        kept = {n: getattr(old, n) for n in old.of_the_head if getattr(given, n) is None}
        kept.pop("multi_label", None)  # They agree, though the old one may be unset.
        return replace(task, settings=replace(new, **kept))

    def params(self, task: Problem, pretrained: Params) -> Params:
        """All that the task starts from, in this host's memory."""
        tuning = task.settings
        known = {} if tuning.random_weights else self._usable(tuning, pretrained)

        def draw(wanted: Callable[[str], bool]) -> dict[str, Any]:
            flat = traverse_util.flatten_dict(task.init(jax.random.key(tuning.seed)), sep="/")
            return {path: leaf for path, leaf in flat.items() if wanted(path)}

        shapes = jax.eval_shape(lambda: draw(bool))
        known = {
            path: self._grown(known[path], path, shapes[path].shape, tuning)
            for path in known.keys() & shapes
        }
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            fresh = jax.device_get(jax.jit(lambda: draw(lambda path: path not in known))())
        lacking = {path.partition("/")[0] for path in fresh if "/layers/" not in path} - {"head"}
        if lacking and not tuning.random_weights:
            log.warning(
                "The model has no %s, which starts from random weights.",
                " or ".join(sorted(lacking)),
            )
        return traverse_util.unflatten_dict(known | fresh, sep="/")

    def _usable(self, tuning: Tuning, pretrained: Params) -> dict[str, np.ndarray]:
        params, old = dict(jax.device_get(pretrained)), self.model.tuning
        if old and "head" in params:
            meaning = ("family", "own_head", "lstm", *old.of_the_head)
            if any(
                (getattr(old, n) or None) != (getattr(tuning, n, None) or None) for n in meaning
            ):
                log.info(
                    "The model's head is for another task or other labels, so it gets a new one."
                )
                del params["head"]
        has_lstm = settings.values(tuning).get("lstm.width")
        if "pooler" in params and not (has_lstm or getattr(tuning, "own_head", None)):
            params["head"] = {"pooler": params["pooler"]}
        return traverse_util.flatten_dict(params, sep="/")

    def _grown(
        self, array: np.ndarray, path: str, shape: tuple[int, ...], tuning: Tuning
    ) -> np.ndarray:
        if array.shape == shape:
            return array
        if not path.endswith(("token_table", "output_table")):
            raise UserError(f"The head does not fit: {path} is {array.shape}, not {shape}.")
        # A new mark starts near the mean of all tokens, and each token of a prompt as a real one.
        random, prompt = np.random.default_rng(tuning.seed), tuning.prompt_tokens
        marks = array.mean(0) + random.normal(0, _NOISE, (shape[0] - len(array) - prompt, shape[1]))
        words = array[random.integers(self.model.tokenizer.vocab_size, size=prompt)]
        return np.concatenate([array, marks, words], dtype=array.dtype)


def _check_same_additions(old: Tuning, new: Tuning) -> None:
    flags = {"--adapters.size": old.adapters.size, "--prompt-tokens": old.prompt_tokens}
    if (old.family, old.adapters, old.prompt_tokens) != (
        new.family,
        new.adapters,
        new.prompt_tokens,
    ):
        given = " ".join(f"{flag} {value}" for flag, value in flags.items() if value)
        raise UserError(
            f"This model was finetuned for {old.family} with {given}, and can go on only in the"
            " same way. For anything else, start from the model that it came from."
        )

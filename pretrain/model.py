"""A trained model: what it is, and how its parameters are read."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
from jax.sharding import Mesh

from pretrain import settings
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.models.compute import Compute
from pretrain.recipes import Recipe
from pretrain.recipes.bert import ELECTRARecipe
from pretrain.tasks import TASKS, Problem, Tuning
from pretrain.training.sharding import host_mesh, own_mesh, place, shardings_of, with_shardings
from pretrain.training.task import Params
from pretrain.transfer.sharing import Apart


@dataclass(frozen=True)
class Model:
    """A trained model. Pass it in place of a path, and it is not read again."""

    recipe: Recipe
    tokenizer: Tokenizer
    _restore: Callable[[Params], Params]
    tuning: Tuning | None = None
    """The settings of its task, if it is finetuned."""
    parts: frozenset[str] | None = None
    """Otherwise, which of the recipe's groups of parameters it has, if not all."""
    own_head: Callable[..., Any] | None = None
    head_shapes: Params | None = None
    """Those of a user's head whose class is not at hand. Its parameters can still be copied."""
    other_head: str | None = None
    """The class of transformers that it came from, if its head had to be left out."""
    _read_apart: Callable[[], Apart] | None = None
    """For a run with frozen weights."""

    @property
    def module(self) -> Any:
        """The Flax module, computing in float32. It does not include a task's head."""
        return self.recipe.module()

    @cached_property
    def params(self) -> Params:
        """The parameters, whole, on one device."""
        return self._read_onto(own_mesh())

    def held(self) -> "Model":
        """This model, once it no longer needs its files."""
        if not self._read_apart:
            _ = self.params
        elif not self.apart:
            vars(self)["apart"] = self._read_apart()
        return self

    @property
    def apart(self) -> Apart | None:
        """If it is `held` and has frozen weights, which it then shares with other models."""
        return vars(self).get("apart")

    @cached_property
    def uses(self) -> dict[Any, Any]:
        """Where its latest use is kept, compiled, for the next call with the same settings."""
        return {}

    def task(self, compute: Compute = Compute()) -> Problem:
        assert self.tuning
        backbone = self.recipe.backbone(compute)
        return TASKS[self.tuning.family](self.tuning, backbone, self.tokenizer, self.own_head)

    def shapes(self) -> Params:
        return self._shapes

    @cached_property
    def _shapes(self) -> Params:
        if self.head_shapes is not None:
            tuning = settings.changed(self.tuning, {"own_head": None})
            usual = replace(self, tuning=tuning, head_shapes=None).shapes()
            return usual | {"head": self.head_shapes}
        if self.tuning:
            return jax.eval_shape(lambda: self.task().init(jax.random.key(0)))
        shapes = self.recipe.shapes()
        return {name: shapes[name] for name in shapes if self.parts is None or name in self.parts}

    def with_head(self, head: Callable[..., Any]) -> "Model":
        """This model, given the class of the head that it was finetuned with."""
        if not (name := getattr(self.tuning, "own_head", None)):
            raise UserError("This model was not finetuned with a `head`. Open it without one.")
        model = replace(self, own_head=head, head_shapes=None)
        given, stored = (jax.tree.map(lambda x: x.shape, m.shapes()["head"]) for m in (model, self))
        if given != stored:
            raise UserError(
                f"The head does not fit. It has the parameters {given}, and the model was finetuned"
                f" with {name}, which has {stored}."
            )
        return model

    def require_pretraining_head(self, command: str) -> None:
        if self.tuning and "head" in self.shapes():
            raise UserError(
                f"This model has a head for {self.tuning.family}. Use pretrain predict."
            )
        if self.recipe.family == "vectors":
            raise UserError(
                f"Word vectors can embed or be finetuned, and are not for {command}."
                " For a fastText classifier, see pretrain fasttext --help."
            )
        if self.parts is not None:
            fault = f"This model has no head, which {command} needs."
            if self.other_head:
                fault = f"pretrain cannot compute the head of this {self.other_head}."
            raise UserError(
                f"{fault} It can embed, be finetuned, or be trained further with --init."
            )

    def manifest(self) -> dict[str, Any]:
        parts = {} if self.parts is None else {"parts": sorted(self.parts)}
        return manifest_of(self.recipe, self.tokenizer, self.tuning) | parts

    def changed(self, recipe: Recipe, params: Params) -> "Model":
        """Another model with the same tokenizer and task."""
        return replace(
            self,
            recipe=recipe,
            _restore=lambda shapes: jax.device_put(params, shardings_of(shapes)),
            _read_apart=None,
        )

    def generator(self) -> "Model":
        """ELECTRA's generator, which is a masked model."""
        if not isinstance(self.recipe, ELECTRARecipe):
            raise UserError(
                f"Only electra has a generator, and this model is {self.recipe.family}."
            )
        return self.changed(self.recipe.generator(), self.module.generator_params(self.params))

    def params_on(self, mesh: Mesh) -> Params:
        if mesh.size == 1:
            return self.params
        if "params" in vars(self):  # Its files may be gone by now.
            return placed_on(self.params, mesh)
        return self._read_onto(mesh)

    def params_on_host(self) -> Params:
        """Whole, even if no one accelerator has room for them."""
        return self.params if "params" in vars(self) else self._read_onto(host_mesh())

    def _read_onto(self, mesh: Mesh) -> Params:
        if self._read_apart:
            return placed_on((self.apart or self._read_apart()).whole(), mesh)
        return self._restore(with_shardings(self.shapes(), mesh))


def placed_on(params: Params, mesh: Mesh) -> Params:
    """Of parameters that every host holds whole."""
    return jax.tree.map(place, jax.device_get(params), shardings_of(with_shardings(params, mesh)))


def manifest_of(
    recipe: Recipe, tokenizer: Tokenizer, tuning: Tuning | None = None
) -> dict[str, Any]:
    """What a checkpoint needs, besides its arrays, to open alone."""
    return {
        "recipe": recipe.to_json(),
        "tokenizer": base64.b64encode(tokenizer.to_bytes()).decode(),
        **({"tuning": tuning.to_json()} if tuning else {}),
    }

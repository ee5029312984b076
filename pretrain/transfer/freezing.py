"""Which parameters are trained, and how fast."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

import jax.numpy as jnp
import optax
from annotated_types import Ge
from flax import traverse_util

from pretrain.errors import UserError
from pretrain.training.frozen import Frozen
from pretrain.training.paths import map_with_path, pattern
from pretrain.training.task import Params
from pretrain.transfer.attachments import ATTACHED

_OF_THE_TASK = ("head/", "mix/")
_ABOVE_THE_LAYERS = re.compile("^head/|^mix/|final_norm/|^output_table$")


@dataclass(frozen=True)
class FreezeSettings:
    layers: Annotated[int, Ge(0)] = 0
    """Freeze the embeddings and this many of the lowest layers."""
    all: bool = False
    """Freeze the backbone, and train only the head and ELMo's mix of layers."""
    pattern: str | None = None
    """Freeze the parameters whose path this matches, such as 'embeddings|norm'."""


@dataclass(frozen=True)
class Freezing:
    settings: FreezeSettings
    backbone: bool
    """Whether the backbone's own weights are all frozen."""
    first_new_token: int | None
    """Rows of the table of tokens from here on have learnt nothing yet, so they are trained."""

    def __call__(self, params: Params) -> tuple[Params, Frozen | None]:
        flat = traverse_util.flatten_dict(params, sep="/")
        chosen = self.settings.pattern and pattern(self.settings.pattern, "--freeze.pattern")
        if chosen and not any(map(chosen.search, flat)):
            raise UserError(
                f"--freeze.pattern {chosen.pattern} matches no parameter. They are: "
                + ", ".join(sorted({path.rpartition("/")[0] or path for path in flat}))
            )
        lowest = self.settings.layers
        depth = max((len(leaf) for path, leaf in flat.items() if "layers/" in path), default=0)
        if lowest > depth:
            raise UserError(f"--freeze.layers is {lowest}, and the model has {depth}.")

        trained: dict[str, Any] = {}
        whole: dict[str, Any] = {}
        lower: dict[str, Any] = {}
        for path, leaf in flat.items():
            is_added = path.startswith(_OF_THE_TASK) or re.search(ATTACHED, path)
            if "layers/" in path:
                frozen = lowest == depth
                if 0 < lowest < depth:
                    lower[path], leaf = leaf[:lowest], leaf[lowest:]
            else:
                frozen = lowest > 0 and not _ABOVE_THE_LAYERS.search(path)
            frozen |= (self.backbone or 0 < lowest == depth) and not is_added
            frozen |= bool(chosen and chosen.search(path))
            if frozen and self.first_new_token and path.endswith("token_table"):
                lower[path], trained[path] = (
                    leaf[: self.first_new_token],
                    leaf[self.first_new_token :],
                )
            else:
                (whole if frozen else trained)[path] = leaf
        if not trained:
            raise UserError("Every parameter is frozen, so there is nothing to train.")
        trees = [traverse_util.unflatten_dict(part, sep="/") for part in (trained, whole, lower)]
        parts = {
            name: tree for name, tree in zip(("whole", "lower"), trees[1:], strict=True) if tree
        }
        return trees[0], parts or None


def by_depth(decay: float, depth: int) -> optax.GradientTransformation:
    """The head learns at the full rate, and each layer below it `decay` times as fast."""

    def scale(path: str, update: Any) -> Any:
        if "layers/" in path:
            rates = decay ** jnp.arange(len(update), 0, -1)
            return update * rates.reshape(-1, *[1] * (update.ndim - 1))
        return update if _ABOVE_THE_LAYERS.search(path) else update * decay ** (depth + 1)

    return optax.stateless(lambda updates, _: map_with_path(scale, updates))

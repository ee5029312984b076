"""Models that froze the same weights hold one copy of them, for as long as any is in use."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from pretrain.training.frozen import Frozen, joined
from pretrain.training.task import Params
from pretrain.transfer.attachments import merge_lora

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Shared:
    frozen: Frozen
    """In this host's memory."""
    checksum: int
    forms: dict[Any, Frozen] = field(default_factory=dict)
    """As inference takes them, by the devices, the precision and whether layers are stacked."""


class Apart(NamedTuple):
    """A model's parameters, with any LoRA not yet merged."""

    trained: Params
    shared: Shared

    def whole(self) -> Params:
        return merge_lora(joined(self.trained, self.shared.frozen))


_held: weakref.WeakValueDictionary[Any, Shared] = weakref.WeakValueDictionary()


def shared(checksum: int, shapes: Frozen, read: Callable[[Frozen], Frozen]) -> Shared:
    """The weights that have this checksum and these shapes. They are read unless they are held."""
    leaves, structure = jax.tree.flatten(shapes)
    key = checksum, structure, tuple(leaf.shape for leaf in leaves)
    if (found := _held.get(key)) is None:
        found = _held[key] = Shared(read(shapes), checksum)
    else:
        log.info("Sharing the frozen weights of a model that is open already")
    return found

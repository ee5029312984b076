"""`pretrain.load`."""

from collections.abc import Callable
from typing import Any

from pretrain.files import PathLike
from pretrain.model import Model
from pretrain.saved import open_model


def load(model: PathLike, head: Callable[..., Any] | None = None) -> Model:
    """Reads a MODEL, as the commands do: its `module`, `params`, `tokenizer` and `recipe`.

    `head` is the class that `finetune` was given, if any. Runs that froze the same backbone share
    one copy of it.
    """
    opened = open_model(model).with_head(head) if head else open_model(model)
    return opened.held()  # Now, since a live run goes on to delete its old checkpoints.

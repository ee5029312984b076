"""Pretrain language models on your own text with JAX.

Each command is a function of the same name, and each flag is a keyword argument.
The one exception is `pretrain recipes`, which is `list_recipes`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pretrain.errors import Diverged, Interrupted, UserError
from pretrain.messages import show_messages

if TYPE_CHECKING:
    from pretrain.api.demo import demo
    from pretrain.api.embed import embed
    from pretrain.api.evaluate import evaluate
    from pretrain.api.export import export
    from pretrain.api.finetune import finetune
    from pretrain.api.generate import generate
    from pretrain.api.list_recipes import list_recipes
    from pretrain.api.load import load
    from pretrain.api.plan import plan
    from pretrain.api.predict import predict
    from pretrain.api.prepare import prepare
    from pretrain.api.report import report
    from pretrain.api.select import select
    from pretrain.api.train import train
    from pretrain.api.weigh import weigh

__all__ = [
    "Diverged",
    "Interrupted",
    "UserError",
    "demo",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "list_recipes",
    "load",
    "plan",
    "predict",
    "prepare",
    "report",
    "select",
    "train",
    "weigh",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """JAX takes seconds to import, so an operation is imported when it is first used."""
    if name not in __all__:
        raise AttributeError(f"module 'pretrain' has no attribute {name!r}")
    show_messages()
    return getattr(importlib.import_module(f"pretrain.api.{name}"), name)

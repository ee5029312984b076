"""Parameters are chosen by a pattern on their path, such as `stack/layers/mlp/up/kernel`."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from pretrain.errors import UserError

BLOCK_KERNELS = "layers/.*kernel$"


def map_with_path(function: Callable[..., Any], *trees: Any) -> Any:
    def apply(path: Any, *leaves: Any) -> Any:
        return function(jax.tree_util.keystr(path, simple=True, separator="/"), *leaves)

    return jax.tree.map_with_path(apply, *trees)


def pattern(text: str, flag: str) -> re.Pattern[str]:
    """One that a user wrote."""
    try:
        return re.compile(text)
    except re.error as error:
        raise UserError(f"{flag} {text} is not a regular expression: {error}.") from error


def first_match[Value](rules: Sequence[tuple[str, Value]], path: str, otherwise: Value) -> Value:
    return next((value for pattern, value in rules if re.search(pattern, path)), otherwise)

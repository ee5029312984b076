"""The flags of the commands that train and quantise: reading them, and listing them in the help."""

import dataclasses
import difflib
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

from pretrain.fasttext.arguments import Arguments, arguments_for
from pretrain.fasttext.errors import Refused

_AUTOTUNE = {
    "autotuneValidationFile": "autotune-validation",
    "autotuneMetric": "autotune-metric",
    "autotunePredictions": "autotune-predictions",
    "autotuneDuration": "autotune-duration",
    "autotuneModelSize": "autotune-modelsize",
}
_KINDS: dict[str, Any] = {"output": str, "saveOutput": bool}
_KINDS |= {f.name: f.type for f in dataclasses.fields(Arguments) if f.name != "model"}
_FLAGS = {f"-{_AUTOTUNE.get(name, name)}": name for name in _KINDS}

_SHRINKING = {"cutoff", "retrain", "qnorm", "qout", "dsub"}
_RETRAINING = {"input", "epoch", "lr", "thread", "verbose", "seed", "label", "backend", "batch"}
OF_QUANTIZE = _SHRINKING | _RETRAINING
_OF_VECTORS = _KINDS.keys() - _SHRINKING - {"minCountLabel", "wordNgrams", *_AUTOTUNE}
_USED = {
    "supervised": _KINDS.keys() - _SHRINKING - {"ws", "t"},
    "skipgram": _OF_VECTORS,
    "cbow": _OF_VECTORS,
    "quantize": {"output", *OF_QUANTIZE},
}
"""Like fastText's, each command accepts the others' flags too."""


def number(name: str, kind: type, text: str) -> Any:
    try:
        return kind(text)
    except ValueError:
        raise Refused(f"{name} must be a {'whole ' * (kind is int)}number, not {text!r}.") from None


def read_flags(words: Iterable[str]) -> tuple[str, dict[str, Any]]:
    """The prefix of the output, and the other values by their names in `Arguments`."""
    given, rest = dict[str, Any](), iter(words)
    for flag in rest:
        if flag not in _FLAGS:
            close = difflib.get_close_matches(flag, _FLAGS, 1)
            raise Refused(
                f"There is no flag {flag}." + "".join(f" Did you mean {c}?" for c in close)
            )
        name = _FLAGS[flag]
        if _KINDS[name] is bool:
            given[name] = True
        elif (text := next(rest, None)) is None:
            raise Refused(f"{flag} needs a value.")
        else:
            given[name] = number(flag, _KINDS[name], text)
    if not given.get("output"):
        raise Refused("-output PREFIX is missing.")
    return given.pop("output"), given


def described_flags(command: str) -> Iterator[str]:
    from pretrain.settings import describe

    defaults = vars(arguments_for("skipgram" if command == "quantize" else command))
    texts = {"output": "The files' path, without a suffix.", "saveOutput": "Write .output too."}
    texts |= {name: schema.get("description") or "" for name, schema in describe(Arguments).items()}
    for flag, name in _FLAGS.items():
        if name in _USED[command]:
            text = texts[name] + (f" Default: {defaults[name]}." if defaults.get(name) else "")
            yield textwrap.fill(text, 80, initial_indent=f"  {flag:22}", subsequent_indent=" " * 24)

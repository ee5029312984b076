"""Fetches a model's files from the Hugging Face hub: only those that hold data, never pickles."""

import hashlib
import logging
import os
import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from pretrain import bucket
from pretrain.data import hf_files
from pretrain.data.tokenizer import TOKENIZER_FILES, Tokenizer
from pretrain.errors import UserError
from pretrain.files import Location, PathLike, cache_folder, download

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
SMALL_FILES = ("config.json", *hf_files.FILES, *TOKENIZER_FILES)
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")
ANSWER_SECONDS = 10
_MAX_TIMEOUT_SECONDS = 86_400

log = logging.getLogger(__name__)


def find_folder(name: PathLike, weights: bool = True) -> Path | None:
    """The cached copy of the hub's model `name`, or None if `name` can only be a local path."""
    if not isinstance(name, str) or not HUB_ID.fullmatch(name) or os.path.lexists(name):
        return None
    import huggingface_hub as hub
    from huggingface_hub import utils

    try:
        utils.validate_repo_id(name)
    except ValueError:
        return None
    patterns = [*SMALL_FILES, *(WEIGHT_FILES if weights else ())]
    # The client's errors come from its own classes, the system and whichever HTTP library it uses.
    try:
        # A download would wait without end for a network that drops its requests.
        hub.model_info(name, timeout=ANSWER_SECONDS)
    except Exception as error:
        if not (folder := _cached(name, patterns, weights)):
            raise UserError(f"{name} is not a folder here, and {_reason(error)}.") from error
        return folder
    if is_long := weights and not _cached(name, patterns, weights):
        log.info("Downloading %s from the Hugging Face hub", name)
    try:
        folder = _snapshot(name, patterns, offline=False, bars=is_long and sys.stderr.isatty())
    except Exception as error:
        raise UserError(f"Cannot download {name}: {_reason(error)}.") from error
    if weights and not _has_weights(folder):
        raise UserError(
            f"{name} has no model.safetensors on the Hugging Face hub. Other formats can run code "
            "and are not read: load it in transformers, and give the folder of `save_pretrained`."
        )
    return folder


def on_disk(folder: Location) -> Path:
    """Weights are mapped into memory, so a model in a bucket is cached, like one on the hub."""
    if isinstance(folder, Path):
        return folder
    prefix = str(folder / "_")[:-1]
    listed = {url.removeprefix(prefix): state for url, state in bucket.listing(prefix).items()}
    files = {
        name: state
        for name, state in listed.items()
        if "/" not in name and any(fnmatchcase(name, each) for each in SMALL_FILES + WEIGHT_FILES)
    }
    version = hashlib.sha256(repr([prefix, files]).encode()).hexdigest()[:16]
    (copy := cache_folder("models") / f"{folder.name}-{version}").mkdir(parents=True, exist_ok=True)
    if missing := [name for name in files if not (copy / name).exists()]:
        log.info("Downloading %s to %s", folder, copy)
    for name in missing:
        download(folder / name, copy / name)
    return copy


def load_tokenizer(name: PathLike) -> Tokenizer:
    """The tokenizer of a folder or file, or of a model on the hub."""
    return Tokenizer.load(find_folder(name, weights=False) or name)


def _snapshot(name: str, patterns: list[str], offline: bool, bars: bool = False) -> Path:
    import huggingface_hub as hub
    from huggingface_hub import constants, utils

    # The client's HTTP library fails with an OverflowError on a timeout of more than 24 days.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    # The client draws bars even for files that it has already, and into logs.
    if hide := not bars and not utils.are_progress_bars_disabled():
        utils.disable_progress_bars()
    try:
        return Path(hub.snapshot_download(name, allow_patterns=patterns, local_files_only=offline))
    finally:
        if hide:
            utils.enable_progress_bars()


def _cached(name: str, patterns: list[str], weights: bool) -> Path | None:
    try:
        folder = _snapshot(name, patterns, offline=True)
    except OSError:
        return None
    return folder if not weights or _has_weights(folder) else None


def _has_weights(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in WEIGHT_FILES)


def _reason(error: BaseException) -> str:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return "the Hugging Face hub gives it only to those who accept its terms and log in"
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return "the Hugging Face hub has no such model, or none that you may read"
    detail = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return f"fetching it from the Hugging Face hub failed ({detail})"

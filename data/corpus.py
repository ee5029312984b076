"""From the sources that a command names, raw or prepared, to token streams."""

import os
from collections.abc import Sequence
from typing import Any, cast

from pretrain.data import store
from pretrain.data.job import Job
from pretrain.data.parts import Part
from pretrain.data.settings import Reading
from pretrain.data.sources import find_source, is_prepared
from pretrain.data.store import Corpus
from pretrain.data.stream import TokenStream
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.files import Location, PathLike, full_path

__all__ = [
    "Corpus",
    "check_unseen",
    "listed_sources",
    "load_corpus",
    "load_text",
    "prepare_corpus",
    "prepare_part",
]

Sources = PathLike | Sequence[PathLike]
DEFAULT_READING = Reading()


def prepare_corpus(sources: Sources, out: PathLike, **options: Any) -> Corpus:
    """All of `prepare_part`'s work, in this process."""
    return cast(Corpus, prepare_part(sources, out, Part(), **options))


def prepare_part(
    sources: Sources,
    out: PathLike,
    part: Part,
    *,
    valid: Sources = (),
    tokenizer: Tokenizer | None = None,
    vocab_size: int,
    split_chinese: bool = False,
    reading: Reading = DEFAULT_READING,
    held_out: float = 0.01,
) -> Corpus | None:
    """Tokenises a part of raw sources into the folder `out`, unless it holds just that already.

    Without `tokenizer`, one of `vocab_size` is trained, with `split_chinese`. Without `valid`, the
    share `held_out` of the documents is set aside. Returns None while other parts are unfinished.
    """
    sources, valid = _required(sources), listed_sources(valid)
    job = Job.find(sources, valid, reading, None if valid else held_out, split_chinese)
    if part.count == 1:
        return job.prepare(full_path(out), tokenizer, vocab_size)
    return job.prepare_part(full_path(out), tokenizer, vocab_size, part)


def load_corpus(
    sources: Sources,
    *,
    valid: Sources = (),
    tokenizer: Tokenizer | None = None,
    vocab_size: int,
    split_chinese: bool = False,
    reading: Reading = DEFAULT_READING,
    held_out: float = 0.01,
) -> Corpus:
    """Opens prepared corpora and raw sources as one corpus. Raw ones go through the cache."""
    sources, valid = _required(sources), listed_sources(valid)
    prepared, tokenizer = _open_prepared([*sources, *valid], tokenizer)
    raw = [source for source in sources if source not in prepared]
    raw_valid = [source for source in valid if source not in prepared]
    corpora = list(prepared.values())
    if raw or raw_valid:
        job = Job.find(raw, raw_valid, reading, None if valid else held_out, split_chinese)
        corpora.append(job.cached(tokenizer, vocab_size))

    fresh = iter(corpora[-1].train)
    train: list[TokenStream] = []
    for source in sources:
        train += prepared[source].train if source in prepared else [next(fresh)]
    held = [prepared[source].valid for source in valid or sources if source in prepared]
    if raw_valid if valid else raw:
        held.append(corpora[-1].valid)
    return Corpus(corpora[-1].tokenizer, train, TokenStream.join(held))


def load_text(
    sources: Sources, tokenizer: Tokenizer, reading: Reading = DEFAULT_READING
) -> TokenStream:
    """All the text of raw sources, and the held-out part of prepared ones, as one stream."""
    sources = _required(sources)
    prepared, _ = _open_prepared(sources, tokenizer)
    streams = [corpus.valid for corpus in prepared.values()]
    if raw := [source for source in sources if source not in prepared]:
        job = Job.find([], raw, reading, None)
        streams.append(job.cached(tokenizer, tokenizer.vocab_size).valid)
    return TokenStream.join(streams)


def check_unseen(scored: Sources, trained: Sources, reading: Reading, but: Sources = ()) -> None:
    """Refuses a file to score that a folder or glob would bring into training among others.

    The files of `but` are left out of training already.
    """

    def files(sources: Sources) -> dict[str, set[Location]]:
        raw = (name for name in listed_sources(sources) if not is_prepared(name))
        return {name: set(find_source(name, reading).files) for name in raw}

    if not (listed_sources(trained) and (held := set().union(*files(scored).values()))):
        return
    held = held.difference(*files(but).values())
    for name, own in files(trained).items():
        if own & held and own - held:
            raise UserError(
                f"{min(map(str, own & held))} is to be scored, and would be trained on as a part"
                f" of {name}. Move it out of there."
            )


def _open_prepared(
    sources: list[str], tokenizer: Tokenizer | None
) -> tuple[dict[str, Corpus], Tokenizer | None]:
    """The prepared corpora among `sources`, and the one tokenizer that everything must use."""
    prepared = {name: store.open_corpus(full_path(name)) for name in sources if is_prepared(name)}
    owner = "the model or --tokenizer"
    for name, corpus in prepared.items():
        if tokenizer is None:
            tokenizer, owner = corpus.tokenizer, name
        elif corpus.tokenizer.digest != tokenizer.digest:
            raise UserError(
                f"{name} was prepared with another tokenizer than that of {owner}. "
                "Give its raw text instead, or prepare it again with --tokenizer."
            )
    return prepared, tokenizer


def listed_sources(sources: Sources) -> list[str]:
    several = [sources] if isinstance(sources, str | os.PathLike) else sources
    return [os.fspath(source) for source in several]


def _required(sources: Sources) -> list[str]:
    if not (names := listed_sources(sources)):
        raise UserError("Name at least one source of text with --data.")
    return names

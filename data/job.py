"""Tokenises raw sources into a folder, unless it holds just that already."""

import hashlib
import json
import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from pretrain.data import build, parts, store
from pretrain.data.parts import Part
from pretrain.data.settings import Reading
from pretrain.data.sources import Source, abridged, find_source
from pretrain.data.split import Split, plan_split
from pretrain.data.store import Corpus
from pretrain.data.tokenizer import Tokenizer, train_tokenizer
from pretrain.errors import UserError, may_pass
from pretrain.files import Location, cache_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    """Raw text to tokenise, and everything but the tokenizer that decides the result."""

    train: list[Source]
    valid: list[Source]
    reading: Reading
    held_out: float | None
    split_chinese: bool
    """How to train a tokenizer, if none is given."""

    @classmethod
    def find(
        cls,
        train: list[str],
        valid: list[str],
        reading: Reading,
        held_out: float | None,
        split_chinese: bool = False,
    ) -> "Job":
        if held_out is not None and not 0 < held_out < 1:
            raise UserError(f"--held-out is a share, above 0 and below 1, not {held_out}.")
        held = [find_source(name, reading) for name in valid]
        held_files = {file for source in held for file in source.files}
        sources = [_without(find_source(name, reading), held_files) for name in train]
        return cls(sources, held, reading, held_out, split_chinese)

    @cached_property
    def name(self) -> str:
        """Stays the same when files change, so that a new cache entry replaces the stale one."""
        names = [[source.name for source in sources] for sources in (self.train, self.valid)]
        return _digest([store.FORMAT_VERSION, names, asdict(self.reading), self.held_out])

    @cached_property
    def inputs(self) -> str:
        return _digest([self.name, [source.fingerprint for source in self.train + self.valid]])

    def cached(self, tokenizer: Tokenizer | None, vocab_size: int) -> Corpus:
        size = tokenizer.vocab_size if tokenizer else vocab_size
        kind = "-split" if self.split_chinese else ""
        folder = cache_folder("corpora") / f"{self.name}-{size}{kind}"
        if tokenizer is None:
            return self.prepare(folder, None, size)
        # A resumed run brings the tokenizer that its first start trained in that entry.
        return self._reuse(folder, tokenizer, size) or self.prepare(
            folder.with_name(f"{self.name}-{tokenizer.digest[:16]}"), tokenizer, size
        )

    def prepare(self, folder: Location, tokenizer: Tokenizer | None, vocab_size: int) -> Corpus:
        if corpus := self._reuse(folder, tokenizer, vocab_size):
            store.tidy(folder)
            return corpus
        with store.claim(folder) as hold:
            # Another process may have done the work while this one waited.
            if corpus := self._reuse(folder, tokenizer, vocab_size):
                return corpus
            made_from = self._made_from(tokenizer, vocab_size)
            tokenizer, split = self._plan(tokenizer, vocab_size)
            log.info("Tokenising into %s", folder)
            shards = store.new_build(folder)
            train, valid = build.write_tokens(shards, tokenizer, self.train, self.valid, split)
            hold.check()
            store.publish(shards, tokenizer, made_from, train, valid)
            return store.open_corpus(folder)

    def prepare_part(
        self, folder: Location, given: Tokenizer | None, vocab_size: int, part: Part
    ) -> Corpus | None:
        if corpus := self._reuse(folder, given, vocab_size):
            return corpus
        made_from = self._made_from(given, vocab_size)
        with store.writing(folder):
            digest = _digest([made_from, given and given.digest, part.count])
            shards = store.shared_build(folder, digest)
            tokenizer, split = parts.shared_plan(shards, lambda: self._plan(given, vocab_size))
            parts.write_part(shards, part, tokenizer, self.train, self.valid, split)
            if missing := parts.unfinished(shards, part.count):
                shown = abridged(missing, 20)
                log.info("Of %d parts, these have yet to finish: %s", part.count, shown)
                return None
        with store.claim(folder) as hold:
            if corpus := self._reuse(folder, given, vocab_size):
                return corpus
            train, valid = parts.join(shards, part.count)
            hold.check()
            store.publish(shards, tokenizer, made_from, train, valid)
            return store.open_corpus(folder)

    def _plan(self, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[Tokenizer, Split]:
        split = Split() if self.held_out is None else plan_split(self.train, self.held_out)
        for source in self.train + self.valid:
            next(source.documents())  # An empty one is better found before the long work.
        if tokenizer is None:
            log.info("Training a tokenizer of %d tokens", vocab_size)
            texts = build.scan_training_text(self.train, split)
            tokenizer = train_tokenizer(texts, vocab_size, split_chinese=self.split_chinese)
        return tokenizer, split

    def _reuse(
        self, folder: Location, tokenizer: Tokenizer | None, vocab_size: int
    ) -> Corpus | None:
        """The corpus in `folder`, if it is whole and is what `prepare` would make."""
        try:
            corpus = store.open_corpus(folder, self._made_from(tokenizer, vocab_size))
        except UserError as error:
            if may_pass(error):  # An outage is no reason to tokenise it all again.
                raise
            return None
        return None if tokenizer and tokenizer.digest != corpus.tokenizer.digest else corpus

    def _made_from(self, tokenizer: Tokenizer | None, vocab_size: int) -> dict[str, object]:
        # A corpus is reused when it has all of these, so a mere extra key would not set it apart.
        key = "split_vocab_size" if self.split_chinese else "trained_vocab_size"
        trained = {} if tokenizer else {key: vocab_size}
        return {"inputs": self.inputs, **trained}


def _without(source: Source, held_files: set[Location]) -> Source:
    """Keeps a file that is named as held-out text out of a folder or glob that also holds it."""
    files = [file for file in source.files if file not in held_files]
    if not files:
        log.warning("%s is both training and held-out text", source.name)
        return source
    if len(files) < len(source.files):
        log.info("Leaving the held-out files in %s out of training", source.name)
    return replace(source, files=files)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]

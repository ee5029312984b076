"""The passes over raw text: a bounded one to train a tokenizer, and a full one to tokenise."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from pretrain.data.long_records import SLICE_CHARACTERS, slices
from pretrain.data.sources import Source
from pretrain.data.split import Split
from pretrain.data.stream import StreamWriter
from pretrain.data.tokenizer import Tokenizer
from pretrain.files import Location
from pretrain.machine import count_usable_cores

SCAN_CHARACTERS = 256_000_000
SCAN_FILES = 64
# Larger batches repeat more of their words, which are encoded once, but take more memory.
BATCH_BYTES = 4_000_000
DOCUMENT_OVERHEAD = 48  # What Python spends on each, which matters when they are tiny.
PROGRESS_SECONDS = 15

log = logging.getLogger(__name__)


@dataclass
class Batch:
    """Texts for one stream."""

    texts: list[bytes] = field(default_factory=list)
    unfinished: list[int] = field(default_factory=list)
    """Which of them are slices of a document that goes on in the next."""

    def encode(self, tokenizer: Tokenizer) -> np.ndarray:
        tokens = tokenizer.encode_documents(self.texts)
        if not self.unfinished:
            return tokens
        ends = np.flatnonzero(tokens == tokenizer.end_id)
        if len(ends) > len(self.texts):  # Some tokenizers also give this id to what they lack.
            ends = np.cumsum([len(tokenizer.encode_documents([text])) for text in self.texts]) - 1
        return np.delete(tokens, ends[self.unfinished])


Batches = Iterable[tuple[StreamWriter, Batch]]


def scan_training_text(sources: Sequence[Source], split: Split) -> Iterator[str]:
    """Training documents from all over the corpus, reading a bounded amount of it."""
    for source in sources:
        budget = SCAN_CHARACTERS // len(sources) + 1
        file_budget = budget // min(len(source.files), SCAN_FILES)
        # Files are often sorted by topic or language, so the first ones are no fair sample.
        for index in sorted(range(len(source.files)), key=_scatter):
            taken = 0
            for document in filter(None, source.read(source.files[index], split.longest)):
                if not split.holds_out(document):
                    yield document
                    taken += len(document)
                if taken > file_budget:
                    break
            budget -= taken
            if budget <= 0:
                break


def _scatter(index: int) -> int:
    return xxhash.xxh3_64_intdigest(b"%d" % index)


def write_tokens(
    folder: Location,
    tokenizer: Tokenizer,
    sources: Sequence[Source],
    valid: Sequence[Source],
    split: Split,
    prefix: str = "",
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Tokenises into `folder`. Returns the entries of the training streams and the held-out one."""
    names = ["valid", *(f"train{number}" for number in range(len(sources)))]
    held, *train = writers = [
        StreamWriter(folder, prefix + name, tokenizer.vocab_size, tokenizer.unk_id)
        for name in names
    ]

    def routed() -> Iterator[tuple[StreamWriter, str]]:
        for source in valid:
            for document in source.documents():
                yield held, document
        for source, writer in zip(sources, train, strict=True):
            for document in source.documents(split.longest):
                yield held if split.holds_out(document) else writer, document

    def report(verb: str) -> None:
        megabytes = sum(writer.text_bytes for writer in writers) / 1e6
        tokens = sum(writer.tokens for writer in writers)
        seconds = time.monotonic() - started
        log.info(f"{verb} {megabytes:,.1f} MB of text into {tokens:,} tokens in {seconds:,.1f} s")

    started = reported = time.monotonic()
    current = None
    for writer, batch, tokens in _encoded(_batches(routed(), tokenizer), tokenizer):
        if writer not in (held, current):
            if current:
                current.close()  # Sources come one after another.
            current = writer
        writer.write(tokens, len(batch.texts) - len(batch.unfinished), sum(map(len, batch.texts)))
        if time.monotonic() - reported > PROGRESS_SECONDS:
            reported = time.monotonic()
            report("So far tokenised")
    report("Tokenised")
    if train and held.documents:
        documents = f"{held.documents:,} document{'s' * (held.documents > 1)}"
        log.info(f"Of those, {held.tokens:,} tokens in {documents} are held out")
    entries = [
        {"source": source.name, **writer.finish()}
        for source, writer in zip(sources, train, strict=True)
    ]
    return entries, held.finish()


def _batches(routed: Iterable[tuple[StreamWriter, str]], tokenizer: Tokenizer) -> Batches:
    """Groups documents by their writer, holding no more than `BATCH_BYTES` back in all."""
    waiting: defaultdict[StreamWriter, Batch] = defaultdict(Batch)
    size = 0
    for writer, document in routed:
        left = len(document)
        for text in slices(document, tokenizer) if left > SLICE_CHARACTERS else (document,):
            batch = waiting[writer]
            if left := left - len(text):
                batch.unfinished.append(len(batch.texts))
            batch.texts.append(content := text.encode())
            size += len(content) + DOCUMENT_OVERHEAD
            if size >= BATCH_BYTES:
                yield from waiting.items()
                waiting, size = defaultdict(Batch), 0
    yield from waiting.items()


def _encoded(
    batches: Batches, tokenizer: Tokenizer
) -> Iterator[tuple[StreamWriter, Batch, np.ndarray]]:
    """Encodes on all cores, in order. Unlike `Executor.map`, it reads only a little ahead."""
    cores = count_usable_cores()
    running: deque[tuple[StreamWriter, Batch, Future[np.ndarray]]] = deque()
    with ThreadPoolExecutor(cores) as pool:
        for writer, batch in batches:
            running.append((writer, batch, pool.submit(batch.encode, tokenizer)))
            if len(running) > 3 * cores:
                writer, batch, tokens = running.popleft()
                yield writer, batch, tokens.result()
        for writer, batch, tokens in running:
            yield writer, batch, tokens.result()

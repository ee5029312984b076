"""From a file to weights."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from pretrain.data.subwords import END
from pretrain.fasttext import vec
from pretrain.fasttext.arguments import Arguments
from pretrain.fasttext.dictionary import LEFT_OUT, Dictionary, count_dictionary
from pretrain.fasttext.errors import EncounteredNaN, Refused
from pretrain.fasttext.examples import Examples
from pretrain.fasttext.matrices import (
    SHARED_ROWS,
    Matrix,
    check_memory,
    fill_randomly,
    shared_rows,
    unused_slots,
)
from pretrain.fasttext.sampling import Bags, Sampler
from pretrain.fasttext.storage import check_rereadable, filled_lines
from pretrain.fasttext.threads import in_order, usable_threads
from pretrain.fasttext.weights import Weights
from pretrain.models import hogwild
from pretrain.models.rows import kernel, new_table
from pretrain.models.updates import PATHS, Updates

log = logging.getLogger(__name__)

Watch = Callable[[float], None]
"""Hears the share of training that is done, and may raise to stop it."""
_JOB_FLOATS = 10**8
"""The arithmetic that a thread does in one go: some milliseconds, so that Ctrl-C is prompt."""
_JOBS_PER_THREAD = 32
"""Jobs that run side by side must have nearly the same rate, or it would never come down to 0."""
_REPORT_SECONDS = 5


class Corpus(NamedTuple):
    """What is known after the first reading, and is the same for every trial of autotune."""

    dictionary: Dictionary
    pretrained: tuple[list[bytes], np.ndarray] | None


def read_corpus(arguments: Arguments) -> Corpus:
    check_rereadable(arguments.input)
    if arguments.hashes and not arguments.bucket:
        raise Refused("Subwords and word n-grams need buckets. Raise bucket, or set maxn to 0.")
    pretrained = None
    if arguments.pretrainedVectors:
        pretrained = vec.read_vectors(arguments.pretrainedVectors, arguments.dim)
    dictionary = count_dictionary(arguments, pretrained[0] if pretrained else ())
    if arguments.verbose:
        sizes = dictionary.total, dictionary.words, dictionary.labels
        log.info("Read {:,} tokens: {:,} words and {:,} labels".format(*sizes))
    return Corpus(dictionary, pretrained)


def train(
    corpus: Corpus, arguments: Arguments, watch: Watch | None = None, memory_share: float = 1
) -> Weights:
    arguments = arguments.but(bucket=arguments.bucket if arguments.hashes else 0)
    dictionary = dataclasses.replace(corpus.dictionary, arguments=arguments)
    words, dim, classes = dictionary.words, arguments.dim, len(dictionary.class_counts)
    first_free = words + min(arguments.bucket, SHARED_ROWS)
    # Once now, and again when it is known how many buckets the input meets.
    check_memory(first_free + classes, dim, arguments.bucket, memory_share)
    slots = unused_slots(words, arguments.bucket)
    with closing(Examples()) as examples:
        bags, rows = _encode(dictionary, examples, slots, first_free)
        check_memory(rows + classes, dim, arguments.bucket, memory_share)
        inputs, outputs = new_table(rows, dim), new_table(classes, dim)
        generator = np.random.default_rng(arguments.seed % 2**32)
        fill_randomly(inputs[:, :dim], generator, usable_threads(arguments.thread))
        inputs[words:first_free, :dim] = shared_rows(arguments.bucket, dim)
        for word, vector in zip(*corpus.pretrained or ((), ()), strict=True):
            if 0 <= (row := dictionary.find(word)) < words:
                inputs[row, :dim] = vector
        _fit(dictionary, examples, bags, inputs, outputs, generator, watch)
    in_place = np.arange(classes, dtype=np.int32)
    return Weights(dictionary, Matrix(inputs, slots, dim), Matrix(outputs, in_place, dim))


def retrain(weights: Weights, watch: Watch | None = None) -> None:
    """Goes on, in place, with weights of which every row is stored in its own slot."""
    dictionary, inputs = weights.dictionary, weights.inputs
    check_rereadable(dictionary.arguments.input)
    with closing(Examples()) as examples:
        bags, _ = _encode(dictionary, examples, inputs.slots, dictionary.words)
        generator = np.random.default_rng(dictionary.arguments.seed % 2**32)
        _fit(dictionary, examples, bags, inputs.table, weights.outputs.table, generator, watch)


def _encode(
    dictionary: Dictionary, examples: Examples, slots: np.ndarray, first_free: int
) -> tuple[Bags, int]:
    """Fills `examples`. Returns the words' bags, and how many rows the input table needs."""
    arguments, words = dictionary.arguments, dictionary.words
    stream = dictionary.encode_words(dictionary.tokens[:words])
    rows = _claim(stream, slots, words, first_free, first_free)
    bags = Bags.of(stream)

    def encode(lines: bytes) -> np.ndarray:
        if arguments.supervised:
            return dictionary.encode_lines(lines, training=True)
        return dictionary.encode_sentences(lines)

    blocks, labelled = filled_lines(arguments.input, whole=arguments.supervised), 0
    for stream in in_order(encode, blocks, usable_threads(arguments.thread)):
        rows = _claim(stream, slots, words, first_free, rows)
        examples.add(stream)
        labelled += _labelled(stream) if arguments.supervised else 0
    if arguments.verbose and 0 < labelled < examples.count:
        log.warning(LEFT_OUT.format(examples.count - labelled, examples.count, arguments.input))
    return bags, rows


@kernel
def _labelled(stream: np.ndarray) -> int:
    """How many examples have a label."""
    count, previous = 0, END
    for index in range(len(stream)):
        if stream[index] < 0:
            count += previous == END and stream[index] != END
            previous = stream[index]
    return count


@kernel
def _claim(stream: np.ndarray, slots: np.ndarray, words: int, first_free: int, rows: int) -> int:
    """Turns buckets into slots, giving each a row of its own when it is first met."""
    for index in range(len(stream)):
        bucket = stream[index]
        if bucket >= words:
            if slots[bucket] < first_free:
                slots[bucket], rows = rows, rows + 1
            stream[index] = slots[bucket]
    return rows


class _Threads:
    """The Numba back end. `device.Device` is the other."""

    job_floats = _JOB_FLOATS

    def __init__(self, inputs: np.ndarray, outputs: np.ndarray, arguments: Arguments) -> None:
        self.tables, self.averaged = (inputs, outputs), arguments.supervised
        self.threads = usable_threads(arguments.thread)

    def learn(self, updates: Updates, layer: int) -> float:
        least = hogwild.SMALL_ERROR if self.threads > 1 else 0
        return hogwild.train(*self.tables, updates, layer, self.averaged, least)

    def finish(self) -> None:
        """The tables are up to date already."""


def _fit(
    dictionary: Dictionary,
    examples: Examples,
    bags: Bags,
    inputs: np.ndarray,
    outputs: np.ndarray,
    generator: np.random.Generator,
    watch: Watch | None,
) -> None:
    arguments, sampler = dictionary.arguments, Sampler(dictionary, bags)
    backend: Any = _Threads
    if arguments.backend == "jax":
        from pretrain.fasttext.device import Device as backend
    learner = backend(inputs, outputs, arguments)

    passes = float(arguments.epoch)
    if not arguments.supervised:
        # fastText counts rare words in the length of a pass, but not as it trains.
        passes *= dictionary.total / dictionary.counts.sum()
    total = round(passes * examples.count)
    size = learner.job_floats / inputs.shape[1] / _cost(sampler, examples, len(outputs))
    if learner.threads > 1:
        size = min(size, total / (_JOBS_PER_THREAD * (learner.threads - 1)))

    def work(job: tuple[np.ndarray, np.ndarray, float, float, int]) -> tuple[float, float, int]:
        stream, spans, before, after, seed = job
        rates = arguments.lr * (1 - before), arguments.lr * (1 - after)
        updates = sampler.draw(stream, spans, rates, seed)
        count = len(updates.targets)
        return after, learner.learn(updates, sampler.layer) if count else 0.0, count

    jobs = _jobs(examples, total, max(1, int(size)), generator)
    progress = _Progress(arguments)
    results = in_order(work, jobs, learner.threads)
    with closing(results):
        for done, loss, count in results:
            _check_finite(loss, arguments)
            progress.add(done, loss, count)
            if watch:
                watch(done)
    if arguments.supervised and not progress.targets:
        raise Refused(f"No line of {arguments.input} has both a known label and a known word.")
    learner.finish()
    for table in (inputs, outputs):
        _check_finite(float(table.min(initial=0)) + float(table.max(initial=0)), arguments)


def _cost(sampler: Sampler, examples: Examples, classes: int) -> float:
    """Roughly how many rows a line reads and writes."""
    arguments, length = sampler.arguments, examples.size / max(examples.count, 1)
    bag = len(sampler.bags.rows) / max(len(sampler.bags.starts) - 1, 1)
    decisions = 1 + arguments.neg if arguments.loss == "ns" else 1 + math.log2(classes)
    outputs = 3 * decisions if sampler.layer == PATHS else classes
    targets = 1 if arguments.supervised else length * min(arguments.ws, length) / 2
    return 2 * length * bag + targets * outputs + 1


def _jobs(
    examples: Examples, total: int, size: int, generator: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray, float, float, int]]:
    """Lines to learn from, the share of training that is done before and after them, and a seed."""
    loads, done = examples.shuffled(generator), 0
    while done < total:
        stream, spans = next(loads)
        spans = spans[: total - done]
        for part in np.array_split(spans, -(-len(spans) // size)):
            before, done = done, done + len(part)
            yield stream, part, before / total, done / total, int(generator.integers(2**63))


def _check_finite(value: float, arguments: Arguments) -> None:
    # Weights this large are on their way to infinity, and their products are there already.
    if not abs(value) < 1e18:
        raise EncounteredNaN(
            f"Encountered NaN: the learning rate is too high (lr {arguments.lr:g})."
        )


class _Progress:
    def __init__(self, arguments: Arguments) -> None:
        self.shown = arguments.verbose > 1
        self.started = self.reported = time.monotonic()
        self.targets, self.recent, self.loss = 0, 0, 0.0

    def add(self, done: float, loss: float, count: int) -> None:
        self.targets, self.recent = self.targets + count, self.recent + count
        self.loss += loss * count
        now = time.monotonic()
        if self.shown and (done == 1 or now - self.reported > _REPORT_SECONDS):
            spent = now - self.started
            times = f"{spent:.1f} s" if done == 1 else f"{spent / done - spent:,.0f} s left"
            log.info("%3.0f%%  loss %.3f  %s", 100 * done, self.loss / max(self.recent, 1), times)
            self.reported, self.recent, self.loss = now, 0, 0.0

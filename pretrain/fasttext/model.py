"""A trained model, with the methods of fastText's."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pretrain.data.subwords import ABSENT, EOS
from pretrain.fasttext import binary, vec
from pretrain.fasttext.arguments import Arguments
from pretrain.fasttext.classifier import Classifier
from pretrain.fasttext.dictionary import tokenize
from pretrain.fasttext.errors import Refused, WrongArgument
from pretrain.fasttext.matrices import Matrix
from pretrain.fasttext.meter import Meter
from pretrain.fasttext.storage import as_bytes, as_lines
from pretrain.fasttext.threads import in_order, usable_threads
from pretrain.fasttext.vectors import Vectors
from pretrain.fasttext.weights import Weights
from pretrain.files import PathLike

_SAMPLE = 64
"""Texts from which a list's bytes are estimated. A list no longer than this gets one thread."""


def _decoded(tokens: Sequence[bytes], errors: str) -> list[str]:
    return [token.decode("utf-8", errors) for token in tokens]


class Model:
    """Its settings, such as `dim` and `loss`, are attributes. Threads may share it to predict."""

    def __init__(self, weights: Weights) -> None:
        self.set_weights(weights)

    def set_weights(self, weights: Weights) -> None:
        for derived in ("classifier", "words", "labels"):
            self.__dict__.pop(derived, None)
        self.weights, self.vectors = weights, Vectors(weights)
        self._dictionary = weights.dictionary
        self._label_names: dict[str, np.ndarray] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in Arguments.__dataclass_fields__:
            raise AttributeError(f"A fastText model has no attribute {name!r}")
        return getattr(self.weights.arguments, name)

    def __getitem__(self, word: str) -> np.ndarray:
        return self.get_word_vector(word)

    def __contains__(self, word: str) -> bool:
        return 0 <= self.get_word_id(word) < self._dictionary.words

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self.weights)

    @cached_property
    def words(self) -> list[str]:
        return self.get_words()

    @cached_property
    def labels(self) -> list[str]:
        return self.get_labels()

    def predict(
        self, text: Any, k: int = 1, threshold: float = 0.0, on_unicode_error: str = "strict"
    ) -> tuple[Any, Any]:
        """The best `k` labels (-1 is all) that reach `threshold`, and their probabilities.

        A string gives a tuple and an array. Many strings give a list of lists and one of arrays.
        """
        classifier, names = self.classifier, self._label_names.get(on_unicode_error)
        if names is None:
            names = np.array(self.get_labels(on_unicode_error=on_unicode_error), object)
            self._label_names[on_unicode_error] = names
        if isinstance(text, str | bytes):
            found = classifier.predict(as_lines([text]), k, threshold)
            return tuple(names.take(found.labels).tolist()), found.probabilities.astype(float)

        texts, size, threads = list(text), _SAMPLE, 1
        if len(texts) > _SAMPLE:
            sample, threads = texts[:: len(texts) // _SAMPLE], usable_threads()
            fitting = classifier.block_bytes(k) * len(sample) // len(as_lines(sample))
            size = min(fitting, len(texts) // threads) + 1
        blocks = (as_lines(texts[start : start + size]) for start in range(0, len(texts), size))
        labels: list[list[str]] = []
        probabilities: list[np.ndarray] = []
        for found in in_order(lambda b: classifier.predict(b, k, threshold), blocks, threads):
            named = names.take(found.labels)
            if (found.counts == found.counts[0]).all() and len(named):
                labels += named.reshape(len(found.counts), -1).tolist()
                probabilities += list(found.probabilities.reshape(len(found.counts), -1))
            else:
                # A copy, since a threshold can leave most of the block's array unused.
                chances = found.probabilities.copy()
                labels += [named[start:end].tolist() for start, end in found.spans()]
                probabilities += [chances[start:end] for start, end in found.spans()]
        return labels, probabilities

    def test(self, path: PathLike, k: int = 1, threshold: float = 0.0) -> tuple[int, float, float]:
        """The number of lines, precision and recall."""
        meter = Meter(self.classifier, path, k, threshold)
        return meter.lines, meter.scores()["precision"], meter.scores()["recall"]

    def test_label(
        self, path: PathLike, k: int = 1, threshold: float = 0.0
    ) -> dict[str, dict[str, float]]:
        meter = Meter(self.classifier, path, k, threshold)
        labels = self.get_labels(on_unicode_error="surrogateescape")
        return {label: meter.scores(label) for label in labels}

    def get_meter(self, path: PathLike, k: int = -1) -> Meter:
        return Meter(self.classifier, path, k, 0.0, curves=True)

    def get_word_vector(self, word: str) -> np.ndarray:
        return self.get_word_vectors([word])[0]

    def get_word_vectors(self, words: Sequence[str]) -> np.ndarray:
        """`[words, dim]`, for known and unknown words alike."""
        if isinstance(words, str | bytes):
            raise WrongArgument("get_word_vectors takes a list. For one, use get_word_vector.")
        return self.vectors.of_words([as_bytes(word) for word in words])

    def get_sentence_vector(self, text: str) -> np.ndarray:
        return self.vectors.of_lines(as_lines([text]))[0]

    def get_input_vector(self, ind: int) -> np.ndarray:
        if not 0 <= ind < len(self.weights.inputs):
            raise Refused(f"There is no row {ind} among {len(self.weights.inputs):,}.")
        return self.weights.inputs.means(np.array([ind, -1], np.int32))[0]

    def get_nearest_neighbors(
        self, word: str, k: int = 10, on_unicode_error: str = "strict"
    ) -> list[tuple[float, str]]:
        return self._nearest([word], [1], k, on_unicode_error)

    def get_analogies(
        self, wordA: str, wordB: str, wordC: str, k: int = 10, on_unicode_error: str = "strict"
    ) -> list[tuple[float, str]]:
        """The words nearest to A - B + C."""
        return self._nearest([wordA, wordB, wordC], [1, -1, 1], k, on_unicode_error)

    def _nearest(
        self, words: list[str], signs: list[int], k: int, errors: str
    ) -> list[tuple[float, str]]:
        found = self.vectors.nearest([as_bytes(word) for word in words], signs, k)
        return [(cosine, word.decode("utf-8", errors)) for cosine, word in found]

    def get_dimension(self) -> int:
        return self.weights.inputs.dim

    def is_quantized(self) -> bool:
        return self.weights.inputs.quantized

    def get_word_id(self, word: str) -> int:
        return self._dictionary.find(as_bytes(word))

    def get_label_id(self, label: str) -> int:
        return max(self.get_word_id(label) - self._dictionary.words, ABSENT)

    def get_subword_id(self, subword: str) -> int:
        return self._dictionary.subword_row(as_bytes(subword))

    def get_subwords(self, word: str, on_unicode_error: str = "strict") -> tuple[list[str], Any]:
        found = self._dictionary.pieces(as_bytes(word))
        pieces = _decoded([piece for piece, _ in found], on_unicode_error)
        return pieces, np.array([row for _, row in found], np.int64)

    def get_line(self, text: Any, on_unicode_error: str = "strict") -> tuple[list[Any], list[Any]]:
        """The words and the known labels of a text, or lists of them for many texts."""
        if not isinstance(text, str | bytes):
            lines = [self.get_line(one, on_unicode_error) for one in text]
            return [words for words, _ in lines], [labels for _, labels in lines]
        dictionary, tokens = self._dictionary, tokenize(as_lines([text]))
        prefix, words, labels = as_bytes(self.label), [], []
        for token in tokens[: tokens.index(EOS) + 1]:
            if (entry := dictionary.find(token)) >= dictionary.words:
                labels.append(token)
            elif entry != ABSENT or not token.startswith(prefix):
                words.append(token)
        return _decoded(words, on_unicode_error), _decoded(labels, on_unicode_error)

    def get_words(self, include_freq: bool = False, on_unicode_error: str = "strict") -> Any:
        return self._entries(slice(self._dictionary.words), include_freq, on_unicode_error)

    def get_labels(self, include_freq: bool = False, on_unicode_error: str = "strict") -> Any:
        """An unsupervised model predicts words, so those are its labels."""
        if not self.weights.arguments.supervised:
            return self.get_words(include_freq, on_unicode_error)
        return self._entries(slice(self._dictionary.words, None), include_freq, on_unicode_error)

    def _entries(self, part: slice, include_freq: bool, errors: str) -> Any:
        names = _decoded(self._dictionary.tokens[part], errors)
        return (names, self._dictionary.counts[part].copy()) if include_freq else names

    def get_input_matrix(self) -> np.ndarray:
        return self.dense_weights().inputs.rows()

    def get_output_matrix(self) -> np.ndarray:
        return self.dense_weights().outputs.rows()

    def dense_weights(self) -> Weights:
        if self.is_quantized():
            raise Refused("A quantised model has codes in place of its matrices.")
        return self.weights

    def set_matrices(self, input_matrix: np.ndarray, output_matrix: np.ndarray) -> None:
        """They may have another width than before."""
        old, dim = self.dense_weights(), np.shape(input_matrix)[-1]
        shapes = (len(old.inputs), dim), (len(old.outputs), dim)
        if (np.shape(input_matrix), np.shape(output_matrix)) != shapes:
            raise Refused(f"The matrices must have the shapes {shapes[0]} and {shapes[1]}.")
        inputs, outputs = Matrix.of(np.asarray(input_matrix)), Matrix.of(np.asarray(output_matrix))
        if not (np.isfinite(inputs.table).all() and np.isfinite(outputs.table).all()):
            raise Refused("The matrices must hold finite numbers.")
        dictionary = dataclasses.replace(old.dictionary, arguments=old.arguments.but(dim=dim))
        self.set_weights(Weights(dictionary, inputs, outputs))

    def quantize(
        self,
        input: PathLike | None = None,
        qout: bool = False,
        cutoff: int = 0,
        retrain: bool = False,
        epoch: int | None = None,
        lr: float | None = None,
        thread: int | None = None,
        verbose: int | None = None,
        dsub: int = 2,
        qnorm: bool = False,
    ) -> None:
        """In place. `cutoff` keeps that many rows, which `retrain` then trains again on `input`."""
        from pretrain.fasttext.quantization import quantize

        optional = {"epoch": epoch or None, "lr": lr or None, "thread": thread, "verbose": verbose}
        arguments = self.weights.arguments.but(
            input=input or "",
            cutoff=cutoff,
            retrain=retrain,
            qout=qout,
            dsub=dsub,
            qnorm=qnorm,
            **{name: value for name, value in optional.items() if value is not None},
        )
        self.set_weights(quantize(self.weights, arguments))

    def save_model(self, path: PathLike) -> None:
        binary.save(self.weights, path)

    def save_vectors(self, path: PathLike) -> None:
        """Writes each word's vector to a .vec file."""
        words = self._dictionary.tokens[: self._dictionary.words]
        vec.write_vectors(path, words, self.get_dimension(), self.vectors.of_vocabulary())

"""`pretrain fasttext ...`: fastText's own commands, flags and output."""

import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from pretrain.fasttext import vec
from pretrain.fasttext.arguments import Arguments, arguments_for
from pretrain.fasttext.binary import stored_arguments
from pretrain.fasttext.classifier import Predictions
from pretrain.fasttext.dictionary import LEFT_OUT
from pretrain.fasttext.errors import Refused
from pretrain.fasttext.FastText import load_model, train_model
from pretrain.fasttext.flags import OF_QUANTIZE, described_flags, number, read_flags
from pretrain.fasttext.meter import Meter
from pretrain.fasttext.storage import STDIN, as_bytes, check_writable, read_lines
from pretrain.files import full_path
from pretrain.messages import say, show_messages

_TRAINING, _SCORING = "-input FILE -output PREFIX [FLAG...]", "MODEL DATA [K] [THRESHOLD]"


def _write(lines: Iterable[bytes]) -> None:
    """Bytes, since words need not be UTF-8; flushed, since someone may be waiting for them."""
    sys.stdout.buffer.writelines(lines)
    sys.stdout.buffer.flush()


def _train(kind: str, *words: str) -> None:
    prefix, given = read_flags(words)
    save_output, small = given.pop("saveOutput", False), bool(given.get("autotuneModelSize"))
    if "input" not in given:
        raise Refused("-input FILE is missing.")
    if small and save_output:
        raise Refused("-saveOutput does not go with a quantised model.")
    paths = [prefix + suffix for suffix in (".ftz" if small else ".bin", ".vec", ".output")]
    inputs = "input", "pretrainedVectors", "autotuneValidationFile"
    sources = [full_path(given[name]) for name in inputs if name in given]
    for path in paths[: 2 + save_output]:
        if check_writable(path) in sources:
            raise Refused(f"{path} is an input, and would be overwritten. Choose another -output.")
    # The file has a row for every bucket, even those that take no memory.
    if (planned := arguments_for(kind, **given)).hashes and not planned.autotuneValidationFile:
        check_writable(paths[0], 4 * planned.bucket * planned.dim)
    model = train_model(kind, given)
    model.save_model(paths[0])
    model.save_vectors(paths[1])
    if save_output:
        names = [as_bytes(label) for label in model.get_labels(on_unicode_error="surrogateescape")]
        vec.write_vectors(paths[2], names, model.dim, model.weights.outputs.blocks())


def _quantize(*words: str) -> None:
    from pretrain.fasttext.quantization import quantize

    prefix, given = read_flags(words)
    check_writable(f"{prefix}.ftz")
    model = load_model(f"{prefix}.bin")
    # People reuse the flags of training here. Those that shape the model are in its file already.
    chosen = {"epoch": Arguments.epoch} | {name: given[name] for name in OF_QUANTIZE & {*given}}
    model.set_weights(quantize(model.weights, model.weights.arguments.but(**chosen)))
    model.save_model(f"{prefix}.ftz")


def _limits(k: str, threshold: str) -> tuple[int, float]:
    return number("K", int, k), number("THRESHOLD", float, threshold)


def _test(each_label: bool, path: str, data: str, k: str = "1", threshold: str = "0") -> None:
    limits, model = _limits(k, threshold), load_model(path)
    meter, dictionary = Meter(model.classifier, data, *limits), model.weights.dictionary
    if left_out := meter.all_lines - meter.lines:
        say(LEFT_OUT.format(left_out, meter.all_lines, data))
    for label in dictionary.tokens[dictionary.words :] if each_label else []:
        scores = (meter.scores(label)[name] for name in ("f1score", "precision", "recall"))
        shown = (b"--------" if math.isnan(score) else b"%.6f" % score for score in scores)
        _write([b"F1-Score : %s  Precision : %s  Recall : %s   %s\n" % (*shown, label)])
    precision, recall, _ = meter.scores().values()
    values = meter.lines, limits[0], precision, limits[0], recall
    _write([b"N\t%d\nP@%d\t%.3g\nR@%d\t%.3g\n" % values])


def _predict(chances: bool, path: str, data: str, k: str = "1", threshold: str = "0") -> None:
    limits, model = _limits(k, threshold), load_model(path)
    names = model.weights.dictionary.tokens[model.weights.dictionary.words :]

    def spelt(found: Predictions) -> bytes:
        items = [names[label] for label in found.labels.tolist()]
        if chances:
            items = [
                b"%s %g" % pair for pair in zip(items, found.probabilities.tolist(), strict=True)
            ]
        if (found.counts != 1).any():
            items = [b" ".join(items[start:end]) for start, end in found.spans()]
        return b"\n".join(items) + b"\n"

    for text in model.classifier.over_file(data, *limits, spelt):
        _write([text])


def _typed_words() -> Iterator[list[bytes]]:
    return (lines.split() for lines in read_lines(STDIN))


def _write_named(names: Iterable[bytes], vectors: Any) -> None:
    _write(name + b" " + line for name, line in zip(names, vec.formatted(vectors), strict=True))


def _word_vectors(path: str) -> None:
    vectors = load_model(path).vectors
    for words in _typed_words():
        _write_named(words, vectors.of_words(words))


def _sentence_vectors(path: str) -> None:
    vectors = load_model(path).vectors
    for lines in read_lines(STDIN):
        _write(vec.formatted(vectors.of_lines(lines)))


def _ngrams(path: str, word: str) -> None:
    model = load_model(path)
    for piece, row in model.weights.dictionary.pieces(as_bytes(word)):
        _write_named([piece], model.get_input_vector(row)[None])


def _nearest(prompt: bytes, signs: list[int], path: str, k: str = "10") -> None:
    count, vectors, query = number("K", int, k), load_model(path).vectors, []
    _write([prompt])
    for word in (word for words in _typed_words() for word in words):
        query.append(word)
        if len(query) == len(signs):
            found, query = vectors.nearest(query, signs, count), []
            _write([*(b"%s %g\n" % (near, cosine) for cosine, near in found), prompt])


def _dump(path: str, part: str) -> None:
    if part not in ("args", "dict", "input", "output"):
        raise Refused(f"There is no part {part!r}. Choose from args, dict, input, output.")
    model = load_model(path)
    dictionary = model.weights.dictionary
    if part == "args":
        spelt = {"supervised": "sup", "skipgram": "sg", "ova": "one-vs-all"}
        values = stored_arguments(dictionary.arguments).items()
        _write(f"{name} {spelt.get(value, value)}\n".encode() for name, value in values)
    elif part == "dict":
        kinds = [b"word"] * dictionary.words + [b"label"] * dictionary.labels
        entries = zip(dictionary.tokens, dictionary.counts, kinds, strict=True)
        _write([b"%d\n" % len(kinds), *(b"%s %d %s\n" % entry for entry in entries)])
    else:
        matrix = getattr(model.dense_weights(), f"{part}s")
        line = b" ".join([b"%g"] * matrix.dim) + b"\n"
        _write([b"%d %d\n" % (len(matrix), matrix.dim)])
        _write(line % tuple(row) for block in matrix.blocks() for row in block.tolist())


class Command(NamedTuple):
    action: Callable[..., None]
    usage: str
    summary: str
    example: str


_LABELLED, _TEXT = "-input train.txt -output model", "-input text.txt -output words"
COMMANDS = {
    "supervised": Command(
        partial(_train, "supervised"),
        _TRAINING,
        "Train a classifier on lines like `__label__a text`.",
        f"{_LABELLED} -epoch 25",
    ),
    **{
        kind: Command(partial(_train, kind), _TRAINING, f"Train word vectors by {kind}.", _TEXT)
        for kind in ("skipgram", "cbow")
    },
    "quantize": Command(
        _quantize, _TRAINING, "Shrink PREFIX.bin to PREFIX.ftz.", "-output model -cutoff 5000"
    ),
    **{
        name: Command(partial(action, in_detail), _SCORING, summary, f"model.bin {example}")
        for name, action, in_detail, summary, example in [
            ("test", _test, False, "Give precision and recall.", "valid.txt"),
            ("test-label", _test, True, "Give each label's precision and recall.", "valid.txt"),
            ("predict", _predict, False, "Give each line's likeliest labels.", "new.txt"),
            ("predict-prob", _predict, True, "Give labels with their probabilities.", "new.txt 3"),
        ]
    },
    "print-word-vectors": Command(
        _word_vectors, "MODEL", "Give vectors for the words on stdin.", "words.bin < text.txt"
    ),
    "print-sentence-vectors": Command(
        _sentence_vectors, "MODEL", "Give vectors for the lines on stdin.", "words.bin < text.txt"
    ),
    "print-ngrams": Command(
        _ngrams, "MODEL WORD", "Give a word's subwords and their vectors.", "words.bin bread"
    ),
    "nn": Command(
        partial(_nearest, b"Query word? ", [1]),
        "MODEL [K]",
        "Find neighbours of the words on stdin.",
        "words.bin",
    ),
    "analogies": Command(
        partial(_nearest, b"Query triplet (A - B + C)? ", [1, -1, 1]),
        "MODEL [K]",
        "Find the words nearest to A - B + C.",
        "words.bin",
    ),
    "dump": Command(
        _dump, "MODEL args|dict|input|output", "Print a part of a model.", "model.bin args"
    ),
}


def _help(name: str) -> str:
    if name in COMMANDS:
        _, usage, summary, example = COMMANDS[name]
        forms, lines = [f"{name} {example}", f"{name} {usage}"], [summary]
        if usage == _TRAINING:
            lines += ["", *described_flags(name)]
        elif usage == _SCORING:
            lines += ["DATA may be - for stdin. The best K labels (-1: all) over THRESHOLD count."]
    else:
        forms = [f"supervised {_LABELLED}", "COMMAND [-h]"]
        lines = [f"  {name:23} {command.summary}" for name, command in COMMANDS.items()]
    opening = [f"usage: pretrain fasttext {forms[0]}", f"       pretrain fasttext {forms[1]}"]
    return "\n".join([*opening, "", *lines])


def run(words: list[str]) -> None:
    name, *rest = words or [""]
    if name in ("-h", "--help") or (
        name in COMMANDS and {"-h", "--help"} & {*rest[:1], *rest[-1:]}
    ):
        print(_help(name))
        return
    if name not in COMMANDS:
        raise Refused(f"Give one of fastText's commands.\n{_help(name)}")
    command, usage, *_ = COMMANDS[name]
    most = len(usage.split())
    if not rest or (usage != _TRAINING and not most - usage.count("[") <= len(rest) <= most):
        raise Refused(f"The usage is: pretrain fasttext {name} {usage}")
    show_messages()
    try:
        command(*rest)
    except MemoryError as error:
        raise Refused(f"There is not enough memory. {error}") from error
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

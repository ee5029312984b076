"""Makes up whatever a page takes for granted, going by its name."""

import json
import random
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet

import pretrain

# The labels are the numbers of these, as in SST-2.
PAIRS = [
    ["red apple", "green forest", "quiet river", "heavy stone", "bright morning"],
    ["small window", "distant mountain", "golden harvest", "flat bread", "winter journey"],
]
# For a model's name: the recipe, and any task and its examples. The first that matches counts.
MODELS = {
    r"(?i)\bner\b": ("bert-tiny", "tag", "made-up.conll"),
    r"sst|reviews|hotels|topics": ("bert-tiny", "classify", "made-up.csv"),
    r"t5": ("t5-tiny",),
    r"bert|MiniLM|my-model": ("bert-tiny",),
    r"": ("gpt-tiny",),
}
_MODEL = re.compile(r"runs?/[\w-]+|my-model|[\w-]+/[\w.]*[A-Za-z\d]-[\w-]+|[\w-]+/gpt2")


def make_inputs(block, written, models):
    """Leaves out the paths `written` by the page. Without `models`, only files are made."""
    for name in dict.fromkeys(re.findall(r"(?<![\w./-])[\w*][\w./*-]*", _named(block))):
        path = Path(name.replace("**", "all").replace("*", "some"))
        if path.exists() or {name, re.sub(r"\.(bin|vec|ftz)$", "", name)} & written:
            continue
        if name.endswith("/") and name != "runs/":
            make_file(path / "text.txt")
        elif _kind_of(path):
            make_file(path)
        elif models and name.endswith("corpus"):
            pretrain.prepare(make_file(Path("made-up.txt")), path)
        elif models and path.suffix == ".bin":
            _make_vectors(path)
        elif models and _MODEL.fullmatch(name):
            _make_model(path, *next(how for key, how in MODELS.items() if re.search(key, name)))


def _named(block):
    code = re.sub(r"(^|\s)#.*", "", block.code)
    return code if block.language == "sh" else " ".join(re.findall(r'"([^"\n]*)"', code))


def _make_model(path, recipe, task=None, examples=None):
    """A folder wins over an id of the same name, so one can stand in for a model on the hub."""
    run = path if path.parts[0] in ("run", "runs") else Path("made-up", path)
    base = Path("made-up", recipe) if task else run
    if not base.exists():
        pretrain.train(recipe, make_file(Path("made-up.txt")), base)
    if task:
        pretrain.finetune(task, base, make_file(Path(examples)), run)
    if run != path:
        pretrain.export(run, path)


def _make_vectors(path):
    from pretrain import fasttext

    text = str(make_file(Path("made-up.txt")))
    fasttext.train_unsupervised(text, dim=8, epoch=1, bucket=1000).save_model(str(path))


def make_file(path):
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    draw = random.Random(path.name)
    rows = [
        (" and ".join(draw.choices(PAIRS[n % 2], k=draw.randint(1, 4))), n % 2) for n in range(60)
    ]
    if path.suffix == ".parquet":
        texts, labels = zip(*rows * 20, strict=True)
        pyarrow.parquet.write_table(pyarrow.table({"text": texts, "label": labels}), path)
    else:
        with pyarrow.output_stream(str(path)) as file:  # It compresses, by the suffix.
            file.write("".join(f"{line}\n" for line in _kind_of(path)(rows)).encode())
    return path


def _words(_):
    return sorted({word for pairs in PAIRS for pair in pairs for word in pair.split()})


def _vectors(rows):
    return [f"{word} {n % 3}.5 {n % 5}.5 -1.0 {n / 10}" for n, word in enumerate(_words(rows))]


def _table(between):
    header = between.join(["text", "label", "weight"])
    return lambda rows: [header, *(between.join([t, str(n), str(n + 1)]) for t, n in rows)]


def _tagged(line):
    def lines(rows):
        for text, _ in rows:
            for number, word in enumerate(text.split(), 1):
                yield line.format(n=number, word=word, tag="O" if word == "and" else "B-THING")
            yield ""

    return lines


def _text(rows):
    """Enough for a tokenizer and a few batches, in paragraphs."""
    for number in range(400):
        yield f"{rows[number % 60][0]} {number * 7919 % 1000} {rows[number // 7][0]}."
        yield from [""] * (number % 4 == 0)


_KINDS = {
    r"glove.*\.txt": _vectors,
    r".*\.vec": lambda rows: [f"{len(_words(rows))} 4", *_vectors(rows)],
    r"(words|terms)\.txt": _words,
    r".*\.txt": _text,
    r".*\.(jsonl|parquet)": lambda rows: (json.dumps({"text": t}) for t in _text(rows) if t),
    r".*\.csv": _table(","),
    r".*\.tsv": _table("\t"),
    r".*\.conll": _tagged("{word} {tag}"),
    r".*\.conllu": _tagged("{n}\t{word}\t_\t{tag}\t_\t_\t0\t_\t_\t_"),
    r".*\.(en|de)": lambda rows: (text for text, _ in rows),
    r".*\.(train|valid|test)": lambda rows: (f"__label__{n} {text}" for text, n in rows * 5),
}


def _kind_of(path):
    name = re.sub(r"\.(gz|bz2|zst)$", "", path.name)
    return next((lines for pattern, lines in _KINDS.items() if re.fullmatch(pattern, name)), None)

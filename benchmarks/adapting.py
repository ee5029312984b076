"""Measures ELMo, word vectors, CoVe, weighing, selecting and sharing against plain alternatives.

    python benchmarks/adapting.py DATA OUT tagging|cove|shift|select|tasks|swap [--seeds N]

DATA holds enwiki, ud_ewt, multi30k, chnsenticorp, waimai, ag_news, glue and wnut17. OUT keeps the
runs, so that a second call only prints. `swap` times the runs of `tasks`. Every score is that of
the last step: nothing is chosen by the examples that it is scored on.
"""

import argparse
import json
import random
import time
from pathlib import Path

import jax
import numpy as np

import pretrain
from pretrain import fasttext
from pretrain.data.formats import read_documents
from pretrain.data.labelled import Columns, read_examples
from pretrain.data.settings import Reading
from pretrain.data.whole_words import word_pattern

LAST = {"eval_every": 10**6}
FROZEN, RANDOM = {"freeze.all": True}, {"random_weights": True}
BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
TASKS = {
    "sentiment": ("classify", "glue/SST-2/dev.tsv", {"lora.rank": 8}),
    "grammar": ("classify", "glue/CoLA/dev.tsv", {"lora.rank": 8}),
    "entities": ("tag", "wnut17/emerging.dev.conll", {"adapters.size": 32}),
}


def show(title: str, values: list[float]) -> None:
    each = ", ".join(f"{value:.4f}" for value in values)
    print(f"{title:44} {np.mean(values):.4f}  ({each})", flush=True)


def jsonl(path: Path, texts: list[str]) -> Path:
    if not path.exists():
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def wikipedia(data: Path, characters: float) -> list[str]:
    articles = list(read_documents(data / "enwiki/train.txt.gz", Reading()))
    return articles[: np.cumsum(list(map(len, articles))).searchsorted(characters)]


def skipgram(texts: list[str], words: list[str], out: Path, **settings) -> Path:
    """Vectors for `words` in GloVe's format. fastText spells those that it has not seen."""
    if not out.exists():
        lines = (line for text in texts for line in text.splitlines())
        spaced = out.with_suffix(".spaced")
        spaced.write_text("".join(" ".join(word_pattern().findall(x)) + "\n" for x in lines))
        model = fasttext.train_unsupervised(spaced, bucket=200_000, thread=1, verbose=0, **settings)
        words = [word for word in dict.fromkeys(words or model.words) if word.split() == [word]]
        rows = zip(words, model.get_word_vectors(words).round(4), strict=True)
        out.write_text("".join(f"{word} {' '.join(map(str, row))}\n" for word, row in rows))
    return out


def treebank(data: Path) -> list[Path]:
    return [data / f"ud_ewt/en_ewt-ud-{part}.conllu.gz" for part in ("dev", "test")]


def tag(data: Path, out: Path, seeds: range, title: str, model: Path, changes: dict) -> None:
    train, test = treebank(data)
    usual = {"valid": test, "epochs": 6, "lstm.width": 64, "learning_rate": 1e-2, **LAST}
    runs = {seed: out / f"{title.replace(' ', '')}-{seed}" for seed in seeds}
    scores = [
        pretrain.finetune("tag", model, train, run, seed=seed, **usual | changes)["accuracy"]
        for seed, run in runs.items()
    ]
    show(title, scores)


def tagging(data: Path, out: Path, seeds: range) -> None:
    texts = wikipedia(data, 15e6)
    print(pretrain.train("elmo-tiny", jsonl(out / "wiki.jsonl", texts), out / "elmo", steps=3000))
    words = [w for f in treebank(data) for e in read_examples("tag", f, Columns()) for w in e.words]
    vectors = skipgram(texts, words, out / "words.txt", dim=128, epoch=3)
    tag(data, out, seeds, "ELMo, frozen", out / "elmo", FROZEN)
    tag(data, out, seeds, "vectors, frozen", vectors, FROZEN)
    tag(data, out, seeds, "vectors, trained", vectors, {})
    tag(data, out, seeds, "random vectors, trained", vectors, RANDOM)
    tag(data, out, seeds, "random ELMo, frozen", out / "elmo", FROZEN | RANDOM)


def cove(data: Path, out: Path, seeds: range) -> None:
    train, valid = (
        [data / f"multi30k/{name.format(language)}" for language in ("en", "de")]
        for name in ("train.{}.gz", "val.{}")
    )
    pretrain.train("t5-tiny", train, out / "t5", steps=1, batch_size=8, eval_batches=1)
    pairs, held = (",".join(map(str, files)) for files in (train, valid))
    run = {"valid": held, "epochs": 1, "best_by": "loss", "learning_rate": 3e-2, **LAST}
    run["optimizer"] = {"name": "muon", "relative": True}  # As T5 needs, from random weights.
    print(pretrain.finetune("text2text", out / "t5", pairs, out / "translator", **run))
    tag(data, out, seeds, "translator, frozen", out / "translator", FROZEN)
    tag(data, out, seeds, "random encoder, frozen", out / "translator", FROZEN | RANDOM)


def shift(data: Path, out: Path, seeds: range) -> None:
    def shuffled(name: str) -> list[dict]:
        examples = read_examples("classify", data / name, Columns())
        records = list({e.text: {"text": e.text, "label": e.label} for e in examples}.values())
        return random.Random(0).sample(records, len(records))

    hotels = shuffled("chnsenticorp/ChnSentiCorp_htl_all.csv.gz")
    takeaways = shuffled("waimai/waimai_10k.csv")
    few, test, target = takeaways[:400], takeaways[400:4400], takeaways[4400:]
    texts = [record["text"] for record in hotels + target]
    vectors = skipgram(texts, [], out / "characters.txt", dim=64, maxn=0, minCount=2)
    for name, source in {"hotels": hotels, "hotels+400": hotels + few}.items():
        for power in (0, 0.5, 1):
            scores = []
            for seed in seeds:
                run = out / f"{name}-{power}-{seed}"
                if not (file := Path(f"{run}.jsonl")).exists():
                    start = time.process_time()
                    found = pretrain.weigh("classify", source, target, file, power=power, seed=seed)
                    print(f"    {found} in {time.process_time() - start:.1f} s of a core")
                usual = {"valid": test, "weight_column": "weight", "seq_len": 128, **LAST}
                scores.append(pretrain.finetune("classify", vectors, file, run, seed=seed, **usual))
            show(f"{name}, power {power}", [each["accuracy"] for each in scores])


def select(data: Path, out: Path, seeds: range) -> None:
    columns = Columns(header=("label", "title", "text"))
    news = [e.text for e in read_examples("classify", data / "ag_news/test.csv.gz", columns)]
    paragraphs = [line for text in wikipedia(data, 15e6) for line in text.splitlines() if line]
    corpus, test = jsonl(out / "paragraphs.jsonl", paragraphs), jsonl(out / "news.jsonl", news[::5])
    if not (picked := out / "picked.jsonl").exists():
        start, target = time.process_time(), [x for n, x in enumerate(news) if n % 5]
        found = pretrain.select(corpus, target, picked)
        print(f"    {found} in {time.process_time() - start:.1f} s of a core")
    drawn = jsonl(out / "drawn.jsonl", random.Random(0).sample(paragraphs, len(paragraphs) // 10))
    pretrain.prepare(corpus, out / "corpus", vocab_size=4096)
    for part in (picked, drawn):
        usual = {"valid": test, "tokenizer": out / "corpus", "steps": 200, **LAST}
        usual["optimizer.name"] = "adamw"
        runs = [(out / f"{part.stem}-{seed}", seed) for seed in seeds]
        for run, seed in runs:
            pretrain.train("gpt-tiny", part, run, seed=seed, **usual)
        show(part.stem, [pretrain.evaluate(run, test)["bits_per_byte"] for run, _ in runs])


def tasks(data: Path, out: Path, _: range) -> None:
    for name, (task, file, method) in TASKS.items():
        pretrain.finetune(task, BACKBONE, data / file, out / name, steps=10, **method, **LAST)


def swap(data: Path, out: Path, _: range) -> None:
    texts = [e.text for e in read_examples("classify", data / TASKS["sentiment"][1], Columns())]

    def measure(title: str, models: list, texts: list[str], turns: int) -> None:
        seconds = []
        for model in models * (turns + 1):
            start = time.perf_counter()
            list(pretrain.predict(model, texts))
            seconds.append(time.perf_counter() - start)
        buffers = {array.unsafe_buffer_pointer(): array.nbytes for array in jax.live_arrays()}
        each, held = np.median(seconds[len(models) :]), sum(buffers.values()) / 2**20
        print(f"{title:24} {len(texts):4} texts  {1e3 * each:7.1f} ms a call  {held:4.0f} MiB held")

    runs = [out / name for name in TASKS]
    models = list(map(pretrain.load, runs))
    measure("shared", models, texts[:1], 10)
    measure("shared, LoRA", models[:1], texts, 2)
    models = [
        model.changed(model.recipe, jax.tree.map(np.array, model.params)).held() for model in models
    ]
    measure("a whole model each", models, texts[:1], 10)
    measure("whole, LoRA merged", models[:1], texts, 2)
    del models
    measure("opened for each call", runs[:2], texts[:1], 1)


def main() -> None:
    parts = {part.__name__: part for part in (tagging, cove, shift, select, tasks, swap)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    for name in given.parts:
        parts[name](given.data, given.out, range(given.seeds))


if __name__ == "__main__":
    main()

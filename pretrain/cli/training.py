"""The commands that lead up to a trained model."""

from collections.abc import Iterator, Mapping
from typing import Any

import pretrain
from pretrain.cli.command import Command
from pretrain.cli.flags import JSON, LABELLED, MODEL, RAW_TEXT, Flag, sources
from pretrain.cli.output import show, show_json, show_scores

_RECIPE = Flag(
    "recipe", "RECIPE", "One that pretrain recipes lists, or a config file.", required=True
)
_DATA = sources("--data", RAW_TEXT, required=True)
_VALID = sources("--valid", "Held-out text. By default a part of --data.")
_RUN = Flag("--out", "FOLDER", "The run's folder. A run that is there resumes.", required=True)
_TOKENIZER = Flag("--tokenizer", "PATH", "That of a run, corpus or model, not a new one.")
_START = (
    _TOKENIZER,
    Flag("--init", "MODEL", "Go on from this model, at its size."),
    Flag("--add-words", "FILE", "New tokens for --init, one to a line."),
)
_TEACHER = Flag("--teacher", "MODEL", "Also learn this model's predictions.", rare=True)
_TRANSFER = (
    _TEACHER,
    sources("--replay", "Earlier data, mixed in at --replay-rate.", rare=True),
    sources("--watch", "More held-out sets, each scored by itself.", rare=True),
)
_ADVICE = {"--lr": "Use --learning-rate.", "--resume": "The same command resumes a run."}


class Demo(Command):
    name, summary = "demo", "Train a small GPT on Python's documentation, with no download."
    examples = ("", "--steps 200 --out runs/short")
    flags = (
        Flag("--out", "FOLDER", "The run's folder. Default: runs/demo."),
        Flag("--steps", "N", "Length of the run."),
    )

    def run(self, **arguments: Any) -> None:
        result = pretrain.demo(**arguments)
        loss, bits = result["valid_loss"], result["valid_bits_per_byte"]
        show(f"Held-out loss: {loss:.3f} ({bits:.3f} bits per byte)")
        show(f"Sample: {result['prompt']}{result['sample']}")


class Recipes(Command):
    name, summary = "recipes", "List the models that can be pretrained, with their sizes."
    examples = ("", "bert")
    flags = (Flag("start", "START", "Only those whose names start with this."), JSON)

    def run(self, json: bool = False, **arguments: Any) -> None:
        row = "{:18} {:>6} {:>6} {:>11} {:>10} {:>7} {:>6} {:>8}  {}".format
        recipes = pretrain.list_recipes(**arguments)
        if not json:
            titles = "recipe layers width parameters vocabulary length batch rate optimizer"
            show(row(*titles.split()))
        for recipe in recipes:
            if json:
                show_json(recipe)
                continue
            sizes = (f"{recipe[name]:,}" for name in ("vocab_size", "seq_len", "batch_size"))
            shape = recipe["layers"], f"{recipe['width']:,}", f"{recipe['parameters'] / 1e6:,.1f}M"
            show(row(recipe["name"], *shape, *sizes, recipe["learning_rate"], recipe["optimizer"]))


class Prepare(Command):
    name, summary = "prepare", "Train a tokenizer and tokenise once, for any number of runs."
    examples = ("--data texts/ --out corpus",)
    flags = (_DATA, _RUN._replace(text="Where the corpus goes."), _VALID, _TOKENIZER)

    def settings(self) -> Iterator[Any]:
        from pretrain.api.prepare import Preparation

        yield Preparation()

    def run(self, **arguments: Any) -> None:
        if (corpus := pretrain.prepare(**arguments)) is not None:
            show(
                f"{arguments['out']}: {sum(map(len, corpus.train)):,} tokens to train on,"
                f" {len(corpus.valid):,} held out, vocabulary {corpus.tokenizer.vocab_size:,}"
            )


class _OfARecipe(Command):
    hint = "After a RECIPE, both kinds of help show its values."

    def settings(self) -> Iterator[Any]:
        from pretrain.recipes import RECIPES

        yield from RECIPES.values()

    def subject(self, word: str) -> Any:
        from pretrain.recipes import find_recipe

        return find_recipe(word, {})


class Train(_OfARecipe):
    name, summary = "train", "Pretrain a model on raw text, or resume."
    examples = (
        "gpt-modern-mini --data texts/ --out runs/first",
        "bert-tiny --data book.txt --out runs/bert --steps 500",
    )
    flags = (_RECIPE, _DATA, _RUN, _VALID, *_START, *_TRANSFER)
    common = (
        *("steps", "epochs", "batch_size", "seq_len", "learning_rate", "vocab_size", "seed"),
        *("text_column", "documents", "encoding", "log_every", "eval_every", "save_every"),
    )
    advice = _ADVICE | {"--model": "Name a RECIPE, and any model to go on from with --init."}

    def settings(self) -> Iterator[Any]:
        from pretrain.hosts import ClusterSettings

        yield from super().settings()
        yield ClusterSettings()

    def run(self, **arguments: Any) -> None:
        pretrain.train(**arguments)


class Plan(_OfARecipe):
    name, summary = "plan", "Foresee a run's mesh, memory and time on other hardware."
    examples = ("gpt-xl --hardware v5e-256", "bert-large --hardware h100-8 --tokens 1e11")
    flags = (
        _RECIPE,
        Flag("--hardware", "NAME", "Such as v4-32, v6e-256 or h100-8.", required=True),
        Flag("--compile", "", "Compile the step for these GPUs, and report the compiler's memory."),
        Flag("--dump-hlo", "FILE", "With --compile, write the optimized HLO here.", rare=True),
        *_START,
        _TEACHER,
        JSON,
    )
    common = ("slices", "mfu", "tokens", "steps", "batch_size", "seq_len", "vocab_size")

    def settings(self) -> Iterator[Any]:
        from pretrain.api.plan import Forecast

        yield Forecast()
        yield from super().settings()

    def run(self, json: bool = False, **arguments: Any) -> None:
        from pretrain.api.plan_text import describe

        plan = pretrain.plan(**arguments)
        show_json(plan) if json else show(describe(plan))


# For each task: what it learns, from which columns, and an example.
TASKS = {
    "classify": (
        "One label or several, for a text or a pair.",
        "text, label and any text_pair",
        "--model runs/bert --train reviews.csv --out runs/reviews",
    ),
    "regress": (
        "A number, for a text or a pair.",
        "text, label and any text_pair",
        "--model runs/bert --train ratings.csv --out runs/ratings",
    ),
    "choose": (
        "The best of several choices.",
        "text, choices and label",
        "--model runs/bert --train endings.jsonl --out runs/endings",
    ),
    "tag": (
        "A tag for each word.",
        "tokens and tags, unless the file is CoNLL",
        "--model runs/bert --train names.conll --out runs/names",
    ),
    "qa": (
        "The part of a context that answers a question.",
        "question, context and answers, as in SQuAD",
        "--model runs/bert --train squad.json --out runs/answers",
    ),
    "text2text": (
        "A text for a text, with T5.",
        "input and target, unless there are two aligned files",
        "--model runs/t5 --train train.en,train.de --out runs/translator",
    ),
    "instruct": (
        "A response to a prompt, with a GPT.",
        "prompt and response, or messages",
        "--model runs/first --train chats.jsonl --out runs/assistant",
    ),
}


class Finetune(Command):
    name, summary = "finetune", "Teach a model a task from labelled examples, or resume."
    examples = (f"classify {TASKS['classify'][2]}",)
    flags = (
        Flag("task", "TASK", "What to learn.", required=True),
        MODEL._replace(name="--model"),
        sources("--train", LABELLED, required=True),
        _RUN,
        sources("--valid", "Held-out examples. By default a part of --train."),
        JSON,
        *_TRANSFER,
    )
    common = (
        *("epochs", "batch_size", "seq_len", "learning_rate", "lora.rank"),
        *("text_column", "label_column", "header", "encoding"),
    )
    hint = "After a TASK, both kinds of help show its own."
    advice = _ADVICE | {"--data": "Use --train.", "--init": "Use --model."}

    def settings(self) -> Iterator[Any]:
        from pretrain.hosts import ClusterSettings

        yield from map(self.subject, TASKS)
        yield ClusterSettings()

    def subject(self, word: str) -> Any:
        from pretrain.tasks import find_tuning

        return find_tuning(word, {})

    def introduction(self, word: str | None) -> tuple[tuple[str, ...], str]:
        if word not in TASKS:
            return super().introduction(word)
        learns, columns, example = TASKS[word]
        return (f"{word} {example}",), f"{learns} The usual columns are {columns}."

    def lists(self, word: str | None) -> Mapping[str, Mapping[str, str]]:
        return {} if word in TASKS else {"Tasks": {name: TASKS[name][0] for name in TASKS}}

    def run(self, json: bool = False, **arguments: Any) -> None:
        show_scores(pretrain.finetune(**arguments), json)


class Report(Command):
    name, summary = "report", "Plot runs on one web page."
    examples = ("runs/first runs/second --out report.html",)
    flags = (
        Flag("runs", "RUN...", "Run folders, finished or live.", required=True),
        Flag("--out", "FILE.html", "The page to write.", required=True),
    )

    def run(self, **arguments: Any) -> None:
        pretrain.report(**arguments)


COMMANDS = (Demo(), Recipes(), Prepare(), Train(), Plan(), Finetune(), Report())

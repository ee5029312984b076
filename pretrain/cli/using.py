"""The commands that use a model."""

from collections.abc import Iterator
from typing import Any, ClassVar

import pretrain
from pretrain.cli.command import Command
from pretrain.cli.flags import JSON, MODEL, RAW_TEXT, TEXTS, Flag, sources
from pretrain.cli.output import show, show_json, show_scores


class Evaluate(Command):
    name, summary = "evaluate", "Score a model on a text or on labelled examples."
    examples = ("runs/first --data held-out.txt", "runs/reviews --data test.csv --json")
    flags = (
        MODEL,
        sources("--data", f"{RAW_TEXT} For a finetuned model, labelled files.", required=True),
        JSON,
    )
    common = ("batch_size", "text_column", "label_column", "header", "documents", "encoding")
    remembered = True

    def settings(self) -> Iterator[Any]:
        from pretrain.api.evaluate import Evaluation
        from pretrain.hosts import ClusterSettings

        yield from (Evaluation(), ClusterSettings())

    def run(self, json: bool = False, **arguments: Any) -> None:
        show_scores(pretrain.evaluate(**arguments), json)


class Generate(Command):
    name, summary = "generate", "Continue a prompt with a GPT, or answer it with T5."
    examples = ('runs/first --prompt "Once upon a" --temperature 0',)
    flags = (
        MODEL,
        Flag(
            "--prompt",
            "TEXT",
            "Text to continue (--prompt=TEXT if it starts with -). Given several times, each"
            " result is a line of JSON.",
            action="append",
        ),
    )

    def settings(self) -> Iterator[Any]:
        from pretrain.decoding.search import Sampling

        yield Sampling()

    def run(self, **arguments: Any) -> None:
        texts = pretrain.generate(**{"prompt": [""], **arguments})
        for text in texts:
            show(text) if len(texts) == 1 else show_json({"text": text})


class Predict(Command):
    name, summary = "predict", "Label, tag or answer texts, or fill each [MASK], in lines of JSON."
    examples = ("runs/reviews --data new-reviews.txt", "runs/bert --data masked.txt --top-k 2")
    flags = (
        MODEL._replace(
            value="MODEL...",
            text=f"{MODEL.text} Given several finetuned ones, each line has the result of each,"
            " by its name.",
        ),
        TEXTS,
    )
    common = ("top_k", "batch_size", "text_column", "pair_column", "header", "encoding")
    advice: ClassVar = {
        "--out": "Results go to stdout: add > FILE.",
        **dict.fromkeys(["--text", "--prompt"], "Pipe a text to --data -."),
    }
    remembered = True

    def settings(self) -> Iterator[Any]:
        from pretrain.filling import Filling

        yield Filling()

    def run(self, **arguments: Any) -> None:
        names = arguments.pop("model")
        models = {name: name for name in names} if len(names) > 1 else names[0]
        for result in pretrain.predict(models, **arguments):
            show_json(result)


class Embed(Command):
    name, summary = "embed", "Turn texts or tokens into vectors."
    examples = ("runs/bert --data texts.txt --out vectors.npy",)
    flags = (MODEL, TEXTS, Flag("--out", "FILE.npy", "A new file.", required=True))

    def settings(self) -> Iterator[Any]:
        from pretrain.api.embed import Embedding

        yield Embedding()

    def run(self, **arguments: Any) -> None:
        pretrain.embed(**arguments)


class Export(Command):
    name, summary = "export", "Write a model for transformers or Orbax."
    examples = ("runs/first --out my-model",)
    flags = (
        MODEL,
        Flag("--out", "FOLDER", "A new or empty folder.", required=True),
        Flag("--format", "hf|orbax", "Default: hf, for transformers."),
        Flag("--generator", "", "ELECTRA's, not the discriminator."),
    )

    def run(self, **arguments: Any) -> None:
        pretrain.export(**arguments)


COMMANDS = (Evaluate(), Generate(), Predict(), Embed(), Export())

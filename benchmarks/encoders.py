"""Times `predict`, `embed` and `export` beside transformers + PyTorch.

    python benchmarks/encoders.py CLASSIFIER TEXTS.txt [--encoder MODEL]

Both are Hugging Face models. Times run from a list of texts to results on the host. The peer sorts
the texts by their tokens, so that it pads little, and is timed in several settings.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from turns import compare, python

import pretrain

DEVICE, BATCH = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 32)
PEER_PREDICT = """
import sys, transformers as t
print(t.pipeline("text-classification", sys.argv[1])(open(sys.argv[2]).read().splitlines()))
"""
PEER_EXPORT = """
import sys, tempfile, transformers as t
for kind in (t.AutoModelForSequenceClassification, t.AutoTokenizer):
    kind.from_pretrained(sys.argv[1]).save_pretrained(tempfile.mkdtemp(dir=sys.argv[2]))
"""


@torch.inference_mode()
def peer(finish, model, batch: int, tokenizer, texts: list[str]) -> np.ndarray:
    ids = tokenizer(texts, truncation=True)["input_ids"]
    order, results = np.argsort([-len(each) for each in ids]), []
    for start in range(0, len(texts), batch):
        part = {"input_ids": [ids[number] for number in order[start : start + batch]]}
        inputs = tokenizer.pad(part, return_tensors="pt").to(DEVICE)
        results.append(finish(model(**inputs), inputs["attention_mask"][..., None]).float())
    return torch.cat(results).cpu().numpy()[order.argsort()]


def chances(output, _):
    return output.logits.softmax(-1)


def mean_state(output, mask):
    return (output.last_hidden_state * mask).sum(1) / mask.sum(1)


def compare_both_sizes(title: str, ours, name: str, kind, finish, texts: list[str]) -> None:
    model, tokenizer = pretrain.load(name), transformers.AutoTokenizer.from_pretrained(name)
    halved = kind.from_pretrained(name, dtype="bfloat16").to(DEVICE)
    compiled = torch.compile(halved, dynamic=True)
    for part in (texts, texts[:1]):
        ways = {"bfloat16": (halved, BATCH), "bfloat16, compiled": (compiled, BATCH)}
        if len(part) > 1:
            ways["the same in half batches"] = compiled, BATCH // 2
        peers = {key: partial(peer, finish, *way, tokenizer, part) for key, way in ways.items()}
        compare(f"{title} {len(part):,} text(s)", partial(ours, model, part), peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("classifier")
    parser.add_argument("texts", type=Path, help="One to a line.")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--no-shell", action="store_true")
    given = parser.parse_args()
    logging.getLogger("pretrain").setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, texts = given.classifier, given.texts.read_text(encoding="utf-8").splitlines()

    def predict(model, part: list[str]) -> list[dict]:
        return list(pretrain.predict(model, part))

    classifier = transformers.AutoModelForSequenceClassification
    compare_both_sizes("predict", predict, name, classifier, chances, texts)
    encoder = transformers.AutoModel
    compare_both_sizes("embed", pretrain.embed, given.encoder, encoder, mean_state, texts)
    if given.no_shell:
        return
    with tempfile.TemporaryDirectory() as folder:
        (few := Path(folder, "few.txt")).write_text("\n".join(texts[:10]), encoding="utf-8")
        compare(
            "predict 10 texts from the shell",
            python("-m", "pretrain", "predict", name, "--data", few),
            {"a script": python("-c", PEER_PREDICT, name, few)},
        )
        compare(
            "import and export from the shell",
            lambda: python(
                "-m", "pretrain", "export", name, "--out", tempfile.mkdtemp(dir=folder)
            )(),
            {"a script": python("-c", PEER_EXPORT, name, folder)},
        )


if __name__ == "__main__":
    main()

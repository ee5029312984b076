import json
import random
import string
import subprocess
import sys

import numpy as np
import pytest

from pretrain.data.stream import StreamWriter, TokenStream
from pretrain.data.tokenizer import Tokenizer, train_tokenizer
from pretrain.hf.tokenizer import write_tokenizer

SYLLABLES = [consonant + vowel for consonant in "bcdfghklmnprstvz" for vowel in "aeiou"]
HANZI = "的一是在不了有和人这中大为上个国我以要他时来用们生到作地于出就分对成会可主发年动"
# Prepares into folder 1, 2 and so on. In folder n it dies by SIGKILL just before its nth change.
KILLED = """
import itertools, json, os, shutil, signal, sys
import pyarrow
from pretrain import prepare
source, root, earlier, settings = json.loads(sys.argv[1])
def die(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    changing = writes or event in ("os.mkdir", "os.rename", "os.remove", "os.link", "shutil.rmtree")
    if changing and str(arguments[0]).startswith(out) and next(changes) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
for fatal in itertools.count(1):
    out, changes = f"{root}/{fatal}", itertools.count(1)
    if earlier:
        shutil.copytree(earlier, out)
    if not os.fork():
        sys.addaudithook(die)
        prepare(source, out, **settings)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        print(fatal)
        sys.exit(status)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PRETRAIN_CACHE", str(folder))
    return folder / "corpora"


@pytest.fixture(scope="session")
def sentences():
    """Makes distinct lines of about 70 characters, with Latin and Chinese words."""

    def make(count, seed=0):
        draw = random.Random(seed)

        def word(parts):
            return "".join(draw.choices(parts, k=draw.randint(1, 4)))

        return [
            " ".join(word(SYLLABLES) for _ in range(10)) + f", {word(HANZI)}{word(HANZI)}。"
            for _ in range(count)
        ]

    return make


@pytest.fixture(scope="session")
def tokenizer(sentences):
    code = "def f(x):\n\tif x\n        return  [x,   x]\r\n\n\n<pad> </s> <0x41> aaaaaaa ▁▁ ▅\0\n"
    return train_tokenizer([*sentences(500), *[code] * 100], 1200)


@pytest.fixture
def write_jsonl(tmp_path):
    def write(name, texts):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return path

    return write


@pytest.fixture
def killed(tmp_path_factory):
    """What `prepare` leaves when it is killed at each of its writes, on a copy of `earlier`."""

    def run(source, earlier, **settings):
        root = tmp_path_factory.mktemp("killed")
        given = json.dumps([source, root, earlier, settings], default=str)
        survivor = int(subprocess.check_output([sys.executable, "-c", KILLED, given]))
        assert survivor > 8
        return [root / str(number) for number in range(1, survivor)]

    return run


@pytest.fixture(scope="session")
def make_stream(tmp_path_factory):
    def make(tokens, vocab_size=2**16):
        writer = StreamWriter(tmp_path_factory.mktemp("stream"), "tokens", vocab_size)
        writer.write(np.asarray(tokens), documents=1, text_bytes=0)
        return TokenStream.open(writer.folder, writer.finish())

    return make


@pytest.fixture(scope="session")
def documents_of():
    def decode(stream, tokenizer):
        tokens = stream.read(0, len(stream))
        *documents, rest = np.split(tokens, np.flatnonzero(tokens == tokenizer.end_id) + 1)
        assert not len(rest)
        return [tokenizer.decode(document) for document in documents]

    return decode


@pytest.fixture(scope="session")
def folders(sentences, tmp_path_factory):
    """Small Hugging Face folders by model type, whose tokenizer.json has stale settings."""
    from tokenizers import implementations

    roberta = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    kinds = {
        "electra": (implementations.BertWordPieceTokenizer(lowercase=False), {}),
        "gpt2": (implementations.ByteLevelBPETokenizer(), {"special_tokens": ["<|endoftext|>"]}),
        "roberta": (implementations.ByteLevelBPETokenizer(), {"special_tokens": roberta}),
        "openai-gpt": (implementations.CharBPETokenizer(), {}),
        "xlm-roberta": (
            implementations.SentencePieceUnigramTokenizer(),
            {"special_tokens": roberta, "unk_token": "<unk>"},
        ),
    }
    signs = " ".join(string.ascii_letters + string.digits + string.punctuation)
    texts = [*sentences(300), *[signs, string.ascii_lowercase + "a", "the cat 2019"] * 20]
    made = {}
    for kind, (trainer, options) in kinds.items():
        trainer.train_from_iterator(texts, vocab_size=600, show_progress=False, **options)
        trainer.enable_truncation(4)
        pipeline = json.loads(trainer.to_str())
        if kind == "openai-gpt":
            pipeline["model"]["vocab"]["\n</w>"] = trainer.get_vocab_size()
        made[kind] = folder = tmp_path_factory.mktemp(kind)
        (folder / "tokenizer.json").write_text(json.dumps(pipeline))
        (folder / "config.json").write_text(json.dumps({"model_type": kind}))
        trainer.save_model(str(folder))
    return made


@pytest.fixture(
    scope="session", params=["ours", "electra", "gpt2", "roberta", "openai-gpt", "xlm-roberta"]
)
def kind(request):
    return request.param


@pytest.fixture(scope="session")
def each(kind, tokenizer, folders):
    """A small tokenizer of every kind in turn."""
    return tokenizer if kind == "ours" else Tokenizer.load(folders[kind])


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """The `AutoTokenizer` of an export."""

    def run(tokenizer, model_type, frame="none"):
        from transformers import AutoTokenizer

        folder = tmp_path_factory.mktemp("export")
        write_tokenizer(tokenizer, folder, 10**9, frame)
        model_type = "gpt2" if model_type == "ours" else model_type
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        return AutoTokenizer.from_pretrained(folder)

    return run

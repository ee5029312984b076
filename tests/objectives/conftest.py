import random

import pytest

from pretrain.data.batches import Windows
from pretrain.data.kernels.random import create_states
from pretrain.data.stream import StreamWriter, TokenStream
from pretrain.data.tokenizer import train_tokenizer
from pretrain.recipes import find_recipe
from pretrain.training.task import Text


def prose(count, sentences, seed=0):
    """Documents of made-up words, in which no sentence occurs twice."""
    draw = random.Random(seed)

    def sentence():
        words = ("".join(draw.choices("abcdefgh", k=draw.randint(1, 6))) for _ in range(4))
        return " ".join(words) + draw.choice([". ", ". ", ". ", ".\n"])

    documents = ([sentence() for _ in range(draw.randint(*sentences))] for _ in range(count))
    return ["".join(document).strip() for document in documents]


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(prose(100, (5, 9)), 480)


@pytest.fixture(scope="session", params=[(20, (60, 90)), (400, (1, 6))], ids=["long", "short"])
def stream(request, tokenizer, tmp_path_factory):
    documents = [text.encode() for text in prose(*request.param)]
    writer = StreamWriter(tmp_path_factory.mktemp("stream"), "tokens", tokenizer.vocab_size)
    writer.write(tokenizer.encode_documents(documents), len(documents), text_bytes=1)
    return TokenStream.open(writer.folder, writer.finish())


@pytest.fixture(scope="session")
def make_task(tokenizer):
    def make(name, **changes):
        small = {"vocab_size": tokenizer.vocab_size, "model.width": 16, "model.layers": 3}
        return find_recipe(name, small | changes).task(tokenizer)

    return make


@pytest.fixture
def text_for(stream, tokenizer):
    """The stream's windows in order, again and again."""

    def make(task, seed=0):
        length = task.window_length(len(stream) / stream.documents)
        windows = Windows(stream, length, tokenizer.end_id)
        count = len(windows)
        return Text(lambda numbers: windows.read([n % count for n in numbers]), count, stream, seed)

    return make


@pytest.fixture
def plain_tokens(stream, tokenizer):
    tokens = stream.read(0, len(stream))
    return tokens[tokens != tokenizer.end_id].tolist()


@pytest.fixture(scope="session")
def generators():
    return lambda count: create_states(0, range(count))

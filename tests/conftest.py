import json
import os
import random
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import emulator
import jax
import numpy as np
import pytest

import pretrain
from pretrain import cli
from pretrain.files import full_path

# Tests in this process see eight CPU devices. The commands that they start see one.
jax.config.update("jax_num_cpu_devices", 8)
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_deterministic_ops=true"
# Every client of a bucket, or of a cloud's metadata, is pointed at a port of this process.
STORAGE = emulator.Emulator()
os.environ.update(STORAGE.environment)

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
SMALL = {
    "vocab_size": 450,
    "seq_len": 32,
    "batch_size": 8,
    "model.width": 32,
    "eval_batches": 2,
    "log_every": 1,
}
QUICKER = {"gpt-tiny": {"optimizer.name": "adamw"}}  # Muon takes longer to compile.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("there is no GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PRETRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def storage():
    """The emulator of Cloud Storage, to count its requests, or to make it slow or unwilling."""
    STORAGE.reset()
    return STORAGE


@pytest.fixture
def bucket(storage):
    """A new bucket on the emulator, as a path. Commands that a test starts reach it too."""
    return full_path(storage.new_bucket())


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the real corpora of ../shared/data are not here")
    return SHARED_DATA


@pytest.fixture(scope="session")
def stories(tmp_path_factory):
    """JSONL in which a word decides the next, so that a small model learns in a few steps."""
    draw = random.Random(0)
    pairs = ["red apple", "green forest", "quiet river", "heavy stone", "bright morning"]
    pairs += ["small window", "distant mountain", "golden harvest", "北京 大学", "winter journey"]
    texts = (" and ".join(draw.choices(pairs, k=draw.randint(2, 30))) + "." for _ in range(600))
    path = tmp_path_factory.mktemp("text") / "stories.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def train(stories):
    """`pretrain.train` for a model that compiles and trains in moments."""

    def run(out, recipe="gpt-tiny", data=stories, **changes):
        return pretrain.train(recipe, data, out, **SMALL | QUICKER.get(recipe, {}) | changes)

    return run


@pytest.fixture(scope="session")
def train_words(stories):
    """The same as a command line."""
    settings = SMALL | QUICKER["gpt-tiny"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]

    def words(out, *more, data=stories):
        return [
            str(word) for word in ["train", "gpt-tiny", "--data", data, "--out", out, *flags, *more]
        ]

    return words


@pytest.fixture(scope="session")
def trained(train, tmp_path_factory):
    """A finished run. Copy it before changing it."""
    out = tmp_path_factory.mktemp("trained") / "run"
    train(out, steps=150, learning_rate=1e-2, save_every=50, eval_every=50)
    return out


@pytest.fixture
def command(capsys):
    """Runs a command line in this process."""

    def run(*words):
        capsys.readouterr()
        status = cli.run([str(word) for word in words])
        return subprocess.CompletedProcess(words, status, *capsys.readouterr())

    return run


@pytest.fixture
def start():
    """Starts a command line in a process of its own, after the Python code `before`."""
    started = []

    def run(words, before="", **options):
        code = f"{before}\nfrom pretrain.cli import main; main()"
        options = {"stderr": subprocess.PIPE, "text": True, **options}
        started.append(subprocess.Popen([sys.executable, "-c", code, *words], **options))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def start_hosts(start):
    """Starts a command line in several real processes, each with its own CPU devices."""

    def run(words, count=2, devices=2, before="", each=lambda process: [], absent=(), **options):
        with socket.create_server(("127.0.0.1", 0)) as free:
            cluster = [
                f"--coordinator=127.0.0.1:{free.getsockname()[1]}",
                f"--num-processes={count}",
            ]
        return [
            start(
                [*map(str, [*words, *cluster, f"--process-id={n}", *each(n)])],
                f"PROCESS = {n}; import jax; jax.config.update('jax_num_cpu_devices', {devices})\n"
                + before,
                **options,
            )
            for n in range(count)
            if n not in absent
        ]

    return run


@pytest.fixture(scope="session")
def finish():
    """Waits for processes, and returns each one's status and messages. A hang fails the test."""

    def wait(processes, seconds=240):
        with ThreadPoolExecutor(len(processes)) as pool:
            said = list(pool.map(lambda process: process.communicate(timeout=seconds), processes))
        return [
            subprocess.CompletedProcess(process.args, process.returncode, *texts)
            for process, texts in zip(processes, said, strict=True)
        ]

    return wait


@pytest.fixture(scope="session")
def metrics_of():
    def read(run):
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    return read


@pytest.fixture(scope="session")
def snapshot():
    def read(folder):
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    return read


@pytest.fixture(scope="session")
def randomised():
    """Zero biases and unit norms would hide a parameter that is used in the wrong place."""

    def draw(shapes, scale=0.2):
        generator = np.random.default_rng(0)
        return jax.tree.map(lambda x: generator.normal(0, scale, x.shape).astype("float32"), shapes)

    return draw


@pytest.fixture
def pretend_cudnn(monkeypatch):
    """Lets JAX lower cuDNN's attention where there is no GPU to ask for its version."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91500)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda _: True)

"""Training, resuming, evaluating and exporting, with everything in a bucket."""

import json
import signal
import time

import jax
import numpy as np
import pytest

import pretrain
from pretrain import bucket as gcs
from pretrain import files
from pretrain.data import ranges
from pretrain.data.batches import Windows
from pretrain.errors import UserError
from pretrain.files import remove, write_atomically
from pretrain.recipes import find_recipe
from pretrain.training.feed import numbered, prefetch, reader_of
from pretrain.training.sharding import make_mesh
from pretrain.training.task import Text

STEADY = {"schedule.shape": "constant", "schedule.warmup": 0, "save_every": 2}


@pytest.fixture
def corpus(stories, bucket):
    write_atomically(bucket / "texts/stories.jsonl", stories.read_bytes())
    pretrain.prepare(f"{bucket}/texts", f"{bucket}/corpus", vocab_size=450)
    return f"{bucket}/corpus"


def losses(entries):
    return [(entry["step"], entry["loss"]) for entry in entries]


def test_a_run_trains_resumes_and_exports_as_on_a_disk(
    train, corpus, bucket, tmp_path, metrics_of, command
):
    run = bucket / "run"
    gcs.write(f"{run}/", b"")
    train(tmp_path / "run", steps=6, **STEADY)
    train(str(run), data=corpus, steps=4, **STEADY)
    # What a save that was killed leaves.
    write_atomically(run / "checkpoints/6/params/manifest.ocdbt", b"half")
    assert (
        command(
            "train", run / "config.json", "--data", corpus, "--out", run, "--steps=6"
        ).returncode
        == 0
    )
    assert losses(metrics_of(run)) == losses(metrics_of(tmp_path / "run"))

    expected = pretrain.evaluate(tmp_path / "run", corpus)["loss"]
    for kind in ("hf", "orbax"):
        pretrain.export(str(run), f"{bucket}/{kind}", kind)
        with pytest.raises(UserError, match="already exists"):
            pretrain.export(str(run), f"{bucket}/{kind}", kind)
    weights = pretrain.load(tmp_path / "run").params
    for model in (run / "checkpoints/6", bucket / "hf", bucket / "orbax"):
        assert jax.tree.all(jax.tree.map(np.array_equal, pretrain.load(str(model)).params, weights))
    assert pretrain.evaluate(str(run), corpus)["loss"] == expected


@pytest.mark.slow
def test_a_damaged_checkpoint_is_set_aside_and_old_ones_are_deleted(
    train, corpus, bucket, metrics_of, storage
):
    run = bucket / "run"
    train(run, data=corpus, steps=4, keep=2, **STEADY)
    before = losses(metrics_of(run))
    storage.refusal = lambda _, path: 400 if "4%2Fmanifest%2Fmetadata" in path else None
    with pytest.raises(UserError, match="cannot be reached"):
        train(run, data=corpus, steps=6, keep=2, **STEADY)
    storage.reset()
    remove(run / "checkpoints/4/params/manifest.ocdbt")
    train(run, data=corpus, steps=6, keep=2, **STEADY)
    assert losses(metrics_of(run))[:4] == before
    assert {path.name for path in (run / "checkpoints").iterdir()} == {"4", "6", "damaged-4-1"}


@pytest.mark.slow
def test_a_model_and_its_words_come_from_a_bucket(train, trained, stories, bucket, tmp_path):
    pretrain.export(trained, bucket / "model")
    write_atomically(bucket / "words.txt", b"zebra\n")
    words = {"init": f"{bucket}/model", "add_words": f"{bucket}/words.txt"}
    pretrain.train("gpt-tiny", stories, tmp_path / "a", steps=1, seq_len=32, batch_size=8, **words)
    assert len(pretrain.load(tmp_path / "a").tokenizer.encode("zebra")) == 1


def test_an_upload_that_broke_off_is_no_model_and_can_be_repeated(bucket, storage):
    def export(*names):
        with files.new_folder(bucket / "model") as folder:
            for name in names:
                (folder / name).write_text(name)

    uploads = iter([None, None, 403])
    storage.refusal = lambda method, _: next(uploads, None) if method == "POST" else None
    with pytest.raises(UserError, match="access is denied"):
        export("old.safetensors", "config.json")
    with pytest.raises(UserError, match="has not finished"):
        pretrain.load(bucket / "model")
    export("new.safetensors")
    assert [file.name for file in (bucket / "model").iterdir()] == ["new.safetensors"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt-tiny", {}),
        ("bert-tiny", {"masking.unit": "word"}),
        ("xlnet-tiny", {"memory": 16}),
        ("t5-tiny", {}),
    ],
)
def test_rows_read_together_are_those_read_one_by_one(name, changes, stories, bucket, monkeypatch):
    monkeypatch.setattr(ranges, "SMALL_CORPUS_BYTES", 0)
    corpus = pretrain.prepare(stories, bucket / "corpus", vocab_size=450)
    recipe = find_recipe(name, {"vocab_size": 450, "seq_len": 32, "batch_size": 24, **changes})
    task, stream = recipe.task(corpus.tokenizer), corpus.train[0]
    windows = Windows(stream, task.window_length(50), corpus.tokenizer.end_id)
    text = Text(windows.read, len(windows), stream, seed=0)
    read = reader_of(stream, lambda numbers: task.read(text, numbers))
    for step, batch in enumerate(
        prefetch(read, [numbered(24, n) for n in range(3)], make_mesh((8, 1, 1)))
    ):
        expected = task.read(text, range(24 * step, 24 * (step + 1)))
        assert jax.tree.all(jax.tree.map(np.array_equal, batch, expected))


QUICK_LEASE = "from pretrain import lease; lease.BEAT_SECONDS, lease.WATCH_SECONDS = 0.2, 3"
SLOW_ROWS = """
import time
from pretrain.data.batches import TrainingRows
read = TrainingRows.read
TrainingRows.read = lambda self, indices: time.sleep(0.1 * len(indices)) or read(self, indices)
"""


@pytest.mark.slow
def test_two_hosts_refuse_a_second_job_and_restart_after_a_kill(
    start, start_hosts, finish, train, train_words, corpus, bucket, tmp_path, metrics_of
):
    def words(steps):
        flags = [
            "--schedule.shape=constant",
            "--schedule.warmup=0",
            "--compute.precision=float32",
            "--save-every=10",
        ]
        return train_words(run, f"--steps={steps}", *flags, data=corpus)

    run = bucket / "run"
    first = start_hosts(words(100_000), before=QUICK_LEASE + SLOW_ROWS)
    while not (run / "checkpoints/10/commit_success.txt").exists():
        assert first[0].poll() is None, first[0].stderr.read()
        time.sleep(0.2)
    (second,) = finish([start(words(100_000), before=QUICK_LEASE)])
    assert (second.returncode, "Another process is training" in second.stderr) == (1, True)

    for process in first:
        process.send_signal(signal.SIGKILL)
    finish(first)
    steps = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["step"] + 5
    results = finish(start_hosts(words(steps), before=QUICK_LEASE))
    assert [result.returncode for result in results] == [0, 0], results
    assert "Resuming from step" in results[0].stderr

    changes = {"schedule.shape": "constant", "schedule.warmup": 0, "compute.precision": "float32"}
    train(tmp_path / "one", steps=steps, **changes)
    one, two = (np.array(losses(metrics_of(each))) for each in (tmp_path / "one", run))
    assert two == pytest.approx(one, rel=1e-3)

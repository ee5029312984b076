"""No size in a model's files or in a flag makes us take more than the files or the machine hold."""

import json
import os
import shutil
import struct
from pathlib import Path

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pretrain
from pretrain.decoding import prompts
from pretrain.errors import UserError
from pretrain.saved import open_model

WEIGHTS, MANIFEST = "model.safetensors", "manifest/metadata"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 548105171\n" % (
    b"0" * 64
)
STORED = Path(__file__).parents[1] / "stored/format-1/run/checkpoints/6"


@pytest.fixture(scope="module")
def models(untrained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in ("gpt-modern", "t5"):
        pretrain.export(untrained(f"{name}-tiny"), folder / name)
    shutil.copytree(STORED, folder / "checkpoint")
    return folder


def changed(file, *path, **changes):
    def change(folder):
        part = content = json.loads((folder / file).read_bytes())
        for name in path:
            part = part[name]
        part.update(changes)
        (folder / file).write_text(json.dumps(content))

    return change


def written(pattern, content):
    def write(folder):
        for file in folder.glob(pattern):
            file.write_bytes(content(file.read_bytes()))

    return write


def headed(header):
    text = json.dumps(header).encode()
    return written(WEIGHTS, lambda _: struct.pack("<Q", len(text)) + text)


def tensor(shape, size):
    return {"score.weight": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}


def sharded(index):
    def shard(folder):
        (folder / WEIGHTS).rename(folder / "model-1-of-2.safetensors")
        (folder / f"{WEIGHTS}.index.json").write_text(index)

    return shard


def config(**changes):
    return changed("config.json", **changes)


def instructed(**kept):
    return config(pretrain={"task": "instruct", **kept})


DAMAGE = {
    "layers": ("gpt-modern", config(num_hidden_layers=10**9), "layers 1,000,000,000. The limit"),
    "width": ("gpt-modern", config(hidden_size=2**16, head_dim=2**14), "larger model than its"),
    "head": ("gpt-modern", config(head_dim=2**20), "larger model than its"),
    "words": ("gpt-modern", config(vocab_size=2**28), "config.json says (268435456, 32)"),
    "overflow": ("gpt-modern", config(intermediate_size=10**30), "The limit is 16,777,216"),
    "positions": ("t5", config(n_positions=10**12), "--max-length"),
    "length": ("gpt-modern", instructed(seq_len=10**9), "--seq-len"),
    "endless": ("gpt-modern", instructed(max_new_tokens=10**12), "--max-new-tokens"),
    "rotation": ("gpt-modern", config(rope_parameters=[["a", 1]]), "wrong type"),
    "nested": ("t5", written("config.json", lambda _: b"[" * 10**5), "not a model's config"),
    "cut": ("t5", written(WEIGHTS, lambda whole: whole[:-1]), "missing or damaged"),
    "header": ("t5", written(WEIGHTS, lambda whole: b"\xff" * 7 + whole[7:]), "missing or damaged"),
    "offsets": ("t5", headed(tensor([10**6, 10**6], 4 * 10**12)), "missing or damaged"),
    "empty": ("t5", headed(tensor([10**12, 0], 0)), "a tensor with no numbers"),
    "pointer": ("t5", written(WEIGHTS, lambda _: POINTER), "git lfs pull"),
    "shard": ("t5", sharded('{"weight_map": {"a": "absent.safetensors"}}'), "is missing"),
    "index": ("t5", sharded("[" * 10**5), "index.json is damaged"),
    "pickle": ("t5", lambda at: (at / WEIGHTS).rename(at / "pytorch_model.bin"), "can run code"),
    "our layers": ("checkpoint", changed(MANIFEST, "recipe", "model", layers=10**9), "The limit"),
    "our words": ("checkpoint", changed(MANIFEST, "recipe", vocab_size=2**28), "larger model"),
    "our length": ("checkpoint", changed(MANIFEST, "recipe", seq_len=2**20), "larger model"),
    "our recipe": ("checkpoint", changed(MANIFEST, recipe=7), "manifest is garbled"),
    "our tokenizer": ("checkpoint", changed(MANIFEST, tokenizer="a"), "manifest is garbled"),
    "our sums": ("checkpoint", changed(MANIFEST, checksums=7), "cannot be read"),
    "our cut": ("checkpoint", written("params/**/d/*", lambda whole: whole[:99]), "cannot be read"),
    "our pointer": ("checkpoint", written("params/**/d/*", lambda _: POINTER), "git lfs pull"),
}


def test_each_is_refused_with_one_message_under_a_cap_on_memory(models, start, finish, tmp_path):
    for name, (model, change, _) in DAMAGE.items():
        change(shutil.copytree(models / model, tmp_path / name))
    commands = [["generate", str(tmp_path / name)] for name in DAMAGE]
    commands.append(["generate", str(models / "gpt-modern"), "--beams=100000"])
    last = ["generate", str(models / "t5"), "--max-new-tokens=10000000"]
    before = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))\n"
    before += f"from pretrain.cli import run\nfor words in {commands}: run(words)"
    (result,) = finish([start(last, before, env=os.environ | {"JAX_PLATFORMS": "cpu"})], 60)
    expected = [message for *_, message in DAMAGE.values()] + 2 * ["Lower --max-new-tokens or"]
    for line, message in zip(result.stderr.splitlines(), expected, strict=True):
        assert line.startswith("Error: ") and message in line


def test_fewer_prompts_go_at_a_time_where_memory_is_short(untrained, monkeypatch):
    batches = []

    def decode(model, most, sampling, end_id, start_id, params, tokens, *_):
        batches.append(len(tokens))
        return [[end_id] * most] * len(tokens)

    monkeypatch.setattr(prompts, "_decode", decode)
    monkeypatch.setattr(prompts, "usable_memory", lambda: 300_000)
    assert pretrain.generate(untrained("gpt-tiny"), ["red"] * 5) == [""] * 5
    assert batches == [2, 2, 2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it_means_the_same(encoding, models, tmp_path):
    file = shutil.copytree(models / "t5", tmp_path / "model") / "config.json"
    file.write_text(file.read_text().strip(), encoding, newline="\r\n")
    assert open_model(file.parent).recipe == open_model(models / "t5").recipe


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
def test_a_file_in_place_of_its_folder_is_named(name, models):
    with pytest.raises(UserError, match="Name the folder"):
        open_model(models / "t5" / name)


ATOMS = st.sampled_from([None, True, 0, -1, 10**5, 2**31, 10**30, 0.5, float("inf"), "", "gelu"])
VALUES = ATOMS | st.lists(ATOMS, max_size=2) | st.dictionaries(st.text("ab", max_size=1), ATOMS)


@pytest.mark.parametrize("name", ["gpt-modern", "t5", "checkpoint"])
def test_any_value_of_any_setting_gives_a_model_or_a_message(name, models, tmp_path):
    folder = shutil.copytree(models / name, tmp_path / "model")
    file = MANIFEST if name == "checkpoint" else "config.json"
    content = (folder / file).read_bytes()

    def paths(part, *above):
        for key, value in part.items():
            yield *above, key
            yield from paths(value, *above, key) if isinstance(value, dict) else ()

    @settings(max_examples=100, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from(list(paths(json.loads(content)))), VALUES)
    def check(path, value):
        (folder / file).write_bytes(content)
        changed(file, *path[:-1], **{path[-1]: value})(folder)
        try:
            open_model(folder)
        except UserError as error:
            assert "\n" not in str(error)

    check()


def test_a_length_that_no_device_has_room_for_ends_evaluation_with_a_message(
    models, stories, monkeypatch
):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr("pretrain.training.evaluation.Evaluator.__call__", exhausted)
    with pytest.raises(UserError, match="ran out of memory"):
        pretrain.evaluate(models / "gpt-modern", stories)

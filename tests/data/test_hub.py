import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest

from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.hf.hub import find_folder, load_tokenizer


class NotFound(OSError):
    response = SimpleNamespace(status_code=404)


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    """Stands in for the client, with the one model `some/model`."""
    state = SimpleNamespace(files=shutil.copytree(folders["gpt2"], tmp_path / "hub"), online=True)
    for name in ("model.safetensors", "pytorch_model.bin", "modeling.py"):
        (state.files / name).touch()

    def model_info(name, timeout):
        if not state.online:
            raise ConnectionError("The network is down.")
        if name != "some/model":
            raise NotFound

    def snapshot_download(name, allow_patterns, local_files_only):
        cached = tmp_path / "cached" / name
        if not local_files_only:
            cached.mkdir(parents=True, exist_ok=True)
            for file in state.files.iterdir():
                if any(fnmatch(file.name, pattern) for pattern in allow_patterns):
                    shutil.copy(file, cached)
        return str(cached.resolve(strict=True))

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return state


@pytest.mark.parametrize("name", ["hub", "./absent", "/absent", "a/b/c", "~/a", "模型", "a--b", ""])
def test_local_paths_are_left_alone(hub, name):
    assert find_folder(name) is None


def test_only_data_is_fetched_and_then_works_offline(hub):
    assert load_tokenizer("some/model").digest == Tokenizer.load(hub.files).digest
    hub.online = False
    assert not (find_folder("some/model", weights=False) / "model.safetensors").exists()
    with pytest.raises(UserError, match=r"not a folder here.*The network is down"):
        find_folder("some/model")
    hub.online = True
    folder = find_folder("some/model")
    assert {file.suffix for file in folder.iterdir()} == {".json", ".txt", ".safetensors"}
    hub.online = False
    assert find_folder("some/model") == folder


def test_a_mistyped_folder_reads_well(hub):
    with pytest.raises(UserError, match=r"^runs/frist is not a folder here, and .* no such model"):
        find_folder("runs/frist")


def test_a_model_with_only_pickles_is_refused(hub):
    (hub.files / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"no model\.safetensors"):
        find_folder("some/model")


def test_a_timeout_that_would_overflow_is_capped(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    find_folder("some/model")
    assert huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT * 1000 < 2**31  # In milliseconds.

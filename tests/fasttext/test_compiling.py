import importlib.util
import subprocess
import sys

import pytest
from numba.core.registry import cpu_target

SOURCE = """
from pretrain.kernels import compilers

kernel, inner = compilers(SHARED)

@inner
def factor():
    return FACTOR

@kernel
def scaled(x):
    return x * factor()
"""
EVERY_KERNEL = """
import sys
import pretrain.fasttext as fasttext

small = {"input": sys.argv[1], "dim": 4, "bucket": 300, "maxn": 3, "epoch": 1, "verbose": 0}
fasttext.train_unsupervised(model="cbow", **small).get_subwords("flour")
model = fasttext.train_supervised(loss="hs", **small)
model.predict("flour"), model.get_subword_id("flo"), fasttext.tokenize("flour")
model.quantize()
model.predict("flour")
fasttext.train_supervised(backend="jax", **small)
print("numba.np.arraymath" in sys.modules)
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports one file afresh. Its globals stand for what it would import from others."""
    monkeypatch.setattr("numba.config.CACHE_DIR", "")
    (path := tmp_path / "loops.py").write_text(SOURCE)
    (shared := tmp_path / "shared.py").write_text("")

    def kernel(factor):
        spec = importlib.util.spec_from_file_location("loops", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "loops", module)
        module.FACTOR, module.SHARED = factor, shared
        spec.loader.exec_module(module)
        assert module.scaled(5) == 5 * factor
        return module.scaled

    return kernel


def test_compiled_code_is_reused_until_something_that_it_imports_changes(load, tmp_path):
    assert not load(2).stats.cache_hits
    assert load(2).stats.cache_hits
    assert not load(3).stats.cache_hits
    (tmp_path / "shared.py").write_text("changed = True")
    assert not load(3).stats.cache_hits


def test_kernels_run_where_no_folder_can_be_written(load, tmp_path, monkeypatch):
    # Permissions would not stop root, but a file in a folder's place does.
    (blocked := tmp_path / "__pycache__").write_text("")
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(blocked))
    assert load(2).stats.cache_path is None


def test_cached_code_loads_without_setting_up_the_compiler(load, monkeypatch):
    load(2)
    monkeypatch.setattr(cpu_target.target_context, "refresh", None)
    assert load(2).stats.cache_hits


@pytest.mark.slow
def test_every_kernel_runs_in_a_process_that_compiles_nothing(labelled):
    """A kernel that used Numba's allocator would crash there, and only there."""
    for _ in range(2):
        command = [sys.executable, "-c", EVERY_KERNEL, labelled]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == "False\n"

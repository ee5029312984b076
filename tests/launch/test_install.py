"""launch/install.sh with stubs for python3 and uv, and the files that repeat the Python version."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
UV_STUB = 'echo "uv $*"'
# Like pyenv's shim, it fails in a directory whose .python-version is not installed.
PYTHON_STUB = """[ ! -e .python-version ] || exit 127
mkdir -p "$3/bin" && cp "$STUBS/pip" "$3/bin/python"
"""
PIP_STUB = 'cp "$STUBS/uv" "$(dirname "$0")/uv"'


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def repository(tmp_path):
    root = tmp_path / "check out"
    (root / "launch").mkdir(parents=True)
    for name in (".python-version", "pyproject.toml", "launch/install.sh"):
        shutil.copy(ROOT / name, root / name)
    return root


@pytest.fixture
def run_install(repository, tmp_path):
    write_script(tmp_path / "bin/python3", PYTHON_STUB)
    write_script(tmp_path / "stubs/pip", PIP_STUB)
    write_script(tmp_path / "stubs/uv", UV_STUB)
    for name in ("bash", "cat", "cp", "dirname", "mkdir", "sed", "tr"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(tmp_path / "bin"), "STUBS": str(tmp_path / "stubs")}

    def run(*extras):
        command = [repository / "launch/install.sh", *extras]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("extras", "target"), [((), "."), (("cuda", "test"), ".[cuda,test]")])
def test_uv_is_bootstrapped_when_python3_fails_inside_the_checkout(run_install, extras, target):
    result = run_install(*extras)
    assert result.returncode == 0, result.stderr
    create_command, install_command = result.stdout.splitlines()
    assert create_command.endswith(f"--python {PYTHON_VERSION} .venv")
    assert install_command.endswith(f"--editable {target}")


@pytest.mark.parametrize(("uv_body", "bootstraps"), [(UV_STUB, False), ("exit 127", True)])
def test_uv_on_the_path_is_used_if_it_runs(run_install, repository, tmp_path, uv_body, bootstraps):
    write_script(tmp_path / "bin/uv", uv_body)
    assert run_install().returncode == 0
    assert (repository / ".uv").exists() == bootstraps


@pytest.mark.parametrize("argument", ["cdua", "cud", "--help", ""])
def test_an_unknown_extra_is_rejected_with_the_known_ones(run_install, argument):
    result = run_install("test", argument)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.split(": ")[-1].split() == list(PROJECT["optional-dependencies"])


def test_an_environment_of_the_required_version_is_reused(run_install, repository):
    write_script(repository / ".venv/bin/python", f"echo Python {PYTHON_VERSION}.2")
    (command,) = run_install().stdout.splitlines()
    assert command.startswith("uv pip install")


def test_an_environment_of_another_version_is_rejected_and_kept(run_install, repository):
    write_script(repository / ".venv/bin/python", "echo Python 3.11.7")
    result = run_install()
    assert (result.returncode, result.stdout) == (1, "")
    assert f"is not a Python {PYTHON_VERSION} environment" in result.stderr
    assert (repository / ".venv/bin/python").exists()


def test_the_package_and_the_image_require_the_same_python_version():
    assert PROJECT["requires-python"] == f">={PYTHON_VERSION}"
    assert f"FROM python:{PYTHON_VERSION}-slim\n" in (ROOT / "launch/Dockerfile").read_text()

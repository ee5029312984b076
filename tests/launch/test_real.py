"""The launcher with the real trainer, and the real installation."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
# These workers have no TPU whose metadata would tell them their places.
INSTALL = """mkdir -p "$1/venv/bin" && echo jax >"$1/requirements.txt"
cat >"$1/venv/bin/pretrain" <<'END'
#!/bin/sh
exec "$PYTHON" -P -m pretrain "$@" --coordinator=127.0.0.1:$PORT --num-processes=2 \\
    --process-id=$WORKER
END
chmod +x "$1/venv/bin/pretrain"
"""


def test_the_real_trainer_saves_at_a_preemption_and_finishes_on_the_next_slice(
    launcher, run_words, ended, cloud, checkout, storage, bucket, stories, train_words
):
    (checkout / "launch/tpu/install.sh").write_text(INSTALL)
    (bucket / "text.jsonl").write_bytes(stories.read_bytes())
    with socket.create_server(("127.0.0.1", 0)) as free:
        own = {"PYTHON": sys.executable, "PORT": free.getsockname()[1], "JAX_PLATFORMS": "cpu"}
    emulator = storage.environment["STORAGE_EMULATOR_HOST"]
    cloud.machine_environment["CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"] = f"{emulator}/storage/v1/"
    flags = [f"--env={name}={value}" for name, value in (storage.environment | own).items()]
    command = train_words(bucket / "run", "--steps=300", data=bucket / "text.jsonl")
    client = launcher(*run_words("", "--any-region", "--max-restarts=0", *flags, command=command))

    assert any("step 3/" in line for line in client.stdout)
    cloud.preempt(cloud.requests[0]["name"])
    said = ended(client)
    assert "A new slice will go on from step" in said and "from step 0." not in said
    steps = [
        json.loads(line)["step"] for line in (bucket / "run/metrics.jsonl").read_text().splitlines()
    ]
    assert steps == list(range(1, 301))
    assert len(cloud.requests) == 2 and not cloud.slices


def test_the_snapshot_installs_with_the_real_script(tmp_path):
    """Downloads uv and the dependencies, but for libtpu."""
    version = (ROOT / ".python-version").read_text().strip()
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-V"]).returncode:
        pytest.skip(f"Python {version} is not installed")
    pack = "import sys, launch.tpu.package as p; sys.stdout.buffer.write(p.snapshot([])[0])"
    archive = subprocess.check_output([sys.executable, "-c", pack], cwd=ROOT)
    (code := tmp_path / "code").mkdir()
    subprocess.run(["tar", "-xzf", "-"], input=archive, cwd=code, check=True)
    settings = (code / "pyproject.toml").read_text()
    (code / "pyproject.toml").write_text(settings.replace("jax[tpu]", "jax"))
    for step in ("tools", "resolve", "install"):
        options = {"cwd": code, "env": os.environ | {"UV_PYTHON_DOWNLOADS": "never"}}
        subprocess.run(["bash", "launch/tpu/install.sh", tmp_path, step], check=True, **options)
    versions = (tmp_path / "requirements.txt").read_text().splitlines()
    assert all("==" in line for line in versions)
    assert any(line.startswith("jax==") for line in versions)
    subprocess.run([tmp_path / "venv/bin/pretrain", "--version"], cwd=code, check=True)
    assert (tmp_path / f"venv/lib/python{version}/site-packages/pretrain/models/gpt.py").is_file()

"""What is sent to the workers: the checkout's code, and the script that starts it."""

from __future__ import annotations

import base64
import hashlib
import io
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

from launch.tpu.job import Job, Refused

ROOT = Path(__file__).resolve().parents[2]
_BUILD_FILES = (".python-version", "pyproject.toml", "setup.py", "README.md")
SOURCE = (*_BUILD_FILES, "pretrain", "models", "data", "launch")
# A file that git does not know yet goes along only if it is code: `data/` invites corpora and keys.
CODE = (".py", ".sh")
LARGEST_BYTES = 50 * 2**20


def _listed(*options: str) -> set[str]:
    command = ["git", "--literal-pathspecs", "ls-files", "-z", "--exclude-standard", *options]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True)
    if listed.returncode:
        raise Refused(f"{ROOT} must be a git checkout: {os.fsdecode(listed.stderr).strip()}")
    return set(os.fsdecode(listed.stdout).split("\0")) - {""}


def _files(named: list[str]) -> list[str]:
    new = {name for name in _listed("--others", "--", *SOURCE) if name.endswith(CODE)}
    names = _listed("--cached", "--", *SOURCE) | new
    names -= _listed("--cached", "--ignored", "--", *SOURCE)
    for name in named:
        plain = not Path(name).is_absolute() and ".." not in Path(name).parts
        here = plain and Path(name).is_file() and Path(name).resolve() == ROOT / name
        if not here or not _listed("--cached", "--others", "--", name):
            raise Refused(
                f"The workers cannot read {name}. Copy it to gs://, or name a small file by its"
                " path within the checkout, where git does not ignore it."
            )
        names.add(Path(name).as_posix())
    return sorted(name for name in names if os.path.lexists(ROOT / name))


def snapshot(named: list[str]) -> tuple[bytes, str]:
    """An archive of the code as it is on disk, with the `named` files, and a digest of it."""
    paths = {name: ROOT / name for name in _files(named)}
    for name, path in paths.items():
        if ROOT not in path.resolve().parents:
            raise Refused(f"{name} is a link that leaves the checkout. The workers would lack it.")
    sizes = {name: path.lstat().st_size for name, path in paths.items()}
    if sum(sizes.values()) > LARGEST_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise Refused(f"The code is over {LARGEST_BYTES >> 20} MB. Move {largest} to gs://.")
    packed, digest = io.BytesIO(), hashlib.sha256()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, path in paths.items():
            archive.add(path, name, recursive=False)
            content = os.fsencode(path.readlink()) if path.is_symlink() else path.read_bytes()
            digest.update(os.fsencode(name) + b"\0" + hashlib.sha256(content).digest())
    return packed.getvalue(), digest.hexdigest()


def scripts(job: Job) -> dict[str, bytes]:
    """The user's words travel inside as JSON, so no shell ever reads them."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as agent:
        for name in _files([]):
            if name.startswith("launch/") and name.endswith(".py"):
                agent.write(ROOT / name, name)
        agent.writestr("launch/job.json", job.encode())
        start = "import sys\nfrom launch.tpu.agent import main\nmain(*sys.argv[1:])\n"
        agent.writestr("__main__.py", start)
    startup = (ROOT / "launch/tpu/startup.sh").read_text()
    startup = startup.replace("@LATEST@", str(int(job.deadline + job.grace_seconds)))
    startup = startup.replace("@PAUSE@", f"{job.poll_seconds:g}")
    startup = startup.replace("@AGENT@", base64.encodebytes(packed.getvalue()).decode().strip())
    shutdown = (ROOT / "launch/tpu/shutdown.sh").read_text()
    return {"startup.sh": startup.encode(), "shutdown.sh": shutdown.encode()}

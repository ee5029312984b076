"""Stops a build that would leave out `models` and `data`. All settings are in pyproject.toml."""

from pathlib import Path

from setuptools import setup

for name in ("models", "data"):
    if not (Path(__file__).parent / "pretrain" / name / "__init__.py").is_file():
        raise SystemExit(
            f"pretrain/{name} must be a symbolic link to ../{name}, and this checkout has no links."
            " Clone again with: git clone -c core.symlinks=true"
        )

setup()

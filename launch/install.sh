#!/usr/bin/env bash
# Installs this checkout into .venv, with the Python version in .python-version.
# Usage: launch/install.sh [EXTRA...]    for example: launch/install.sh cuda test
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
python_version=$(cat .python-version)
extras=$(IFS=, && echo "$*")

# uv only warns about an unknown extra, so a misspelt `cuda` would install the CPU build.
known_extras=$(sed -n '/^\[project.optional-dependencies]/,/^$/s/ = .*//p' pyproject.toml | tr '\n' ' ')
for extra in "$@"; do
    if [[ " $known_extras" != *" $extra "* ]]; then
        echo "Unknown extra '$extra'. Usage: $0 [EXTRA...], with any of: ${known_extras% }" >&2
        exit 2
    fi
done

if [ -e .venv ] && [[ $(.venv/bin/python --version 2>&1) != "Python $python_version".* ]]; then
    echo "$root/.venv is not a Python $python_version environment. Delete it and run $0 again." >&2
    exit 1
fi

# uv finds an interpreter of that version, or downloads one.
if ! uv=$(command -v uv) || ! "$uv" --version >/dev/null 2>&1; then
    uv=$root/.uv/bin/uv
    if [ ! -x "$uv" ]; then
        # Inside the checkout, pyenv's python3 follows .python-version, which may not be installed.
        (cd / && python3 -m venv "$root/.uv")
        .uv/bin/python -m pip install --quiet 'uv>=0.14.1'
    fi
fi

# --seed adds pip. Without it, `pip` in the activated environment would install somewhere else.
[ -e .venv ] || "$uv" venv --seed --python "$python_version" .venv
"$uv" pip install --python .venv --compile-bytecode --editable ".${extras:+[$extras]}"

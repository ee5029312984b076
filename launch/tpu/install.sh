#!/bin/bash
# One step of a worker's installation into FOLDER/venv. Usage: install.sh FOLDER STEP
set -euo pipefail
folder=$1
uv=$folder/tools/bin/uv

case $2 in
tools)
    # The TPU images are Ubuntu 22.04, whose Python 3.10 is too old for JAX.
    python3 -m pip install --quiet --upgrade --target "$folder/tools" uv==0.14.1
    "$uv" venv --quiet --clear --python "$(cat .python-version)" "$folder/venv"
    ;;
resolve)
    "$uv" pip compile --quiet --python "$folder/venv" --extra tpu --no-header --no-annotate \
        --output-file "$folder/requirements.txt" pyproject.toml
    ;;
install)
    "$uv" pip install --quiet --python "$folder/venv" --compile-bytecode --no-deps \
        -r "$folder/requirements.txt" .
    echo "Installed."
    ;;
esac

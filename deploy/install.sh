#!/bin/sh
# Usage: install.sh PYTHON PIP_ARGUMENT...
# `pip install` at the pinned versions. TORCH_INDEX_URL chooses the build of torch and torchvision.
set -eu
python=$1
shift
pins=$(dirname "$0")/constraints.txt
pip() { "$python" -m pip "$@"; }

# The pip that comes with Python may be too old for --build-constraint.
pip install --quiet --constraint "$pins" pip

if [ -n "${TORCH_INDEX_URL:-}" ]; then
    # An index for an older CUDA may end before the pinned release, so pyproject.toml's range applies.
    grep -Eo '^ *"torch(vision)?[<>=][^"]*' "$(dirname "$0")/../pyproject.toml" | tr -d ' "' |
        pip install --index-url "$TORCH_INDEX_URL" --upgrade --no-deps --requirement /dev/stdin
    chosen=$(pip list --format freeze | grep -E '^torch(vision)?==')
    # The pinned GPU libraries belong to the default build, and pip would go back to it to meet
    # them. With the chosen build pinned instead, pip keeps it or fails.
    adapted=$(mktemp)
    trap 'rm "$adapted"' EXIT
    grep -Ev '^(torch|torchvision|triton|cuda-.*|nvidia-.*)==' "$pins" > "$adapted"
    echo "$chosen" >> "$adapted"
    pins=$adapted
    set -- --extra-index-url "$TORCH_INDEX_URL" "$@"
fi

pip install --constraint "$pins" --build-constraint "$pins" "$@"

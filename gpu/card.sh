#!/bin/sh
# Run gpu/card.py with the Python that is given, on this checkout, and fetch nothing.
set -eu
python=$1
shift
export PYTHONSAFEPATH=1  # or the root folder `loopgrad` would stand in for the installed package
installed=$("$python" -c 'import importlib.util as u; print(getattr(u.find_spec("loopgrad"), "origin", ""))')
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
if [ "$installed" != "$(pwd -P)/loopgrad/__init__.py" ]; then
    "$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$site" .
fi
cp -R gpu "$site"
PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" "$python" -m gpu.card "$@"

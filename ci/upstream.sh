#!/usr/bin/env bash
# Runs transformers' own model tests on stock and on optimized models, and fails if one passes on stock only.
# Usage: ci/upstream.sh [CASE ...]    (names from tests/support/tiny.py; by default one of each family)
set -euo pipefail
cd "$(dirname "$0")/.."

ci/setup.sh test
python=.venv/bin/python
version="$($python -c 'from importlib.metadata import version; print(version("transformers"))')"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

$python -m pip install --quiet parameterized
$python -m pip download --quiet --no-deps --no-binary transformers --dest "$work" "transformers==$version"
tar -xzf "$work"/transformers-*.tar.gz -C "$work" --strip-components 1
$python -m tests.upstream "$work/tests" "$@"

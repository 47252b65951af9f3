#!/usr/bin/env bash
# Style, types and import layers.
set -euo pipefail
cd "$(dirname "$0")/.."

ci/setup.sh dev
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports --no-cache

#!/usr/bin/env bash
# scripts/test.sh [PYTEST ARGUMENTS]   Runs ruff, mypy, the import contract and the tests. --slow adds the slow tier.
# VERSIONS=oldest runs the tests alone, on the oldest supported torch, Triton and transformers,
# and VERSIONS=newest on the newest. scripts/versions lists them.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment dev "${VERSIONS:-current}"
cd "$root"

if [ "${VERSIONS:-current}" = current ]; then
  ruff check .
  ruff format --check .
  mypy
  lint-imports
fi
exec pytest -q --numprocesses auto --maxprocesses 8 --dist loadgroup "$@"

#!/usr/bin/env bash
# Run experiment files, and copy their tables and plots into results/: experiments/refresh.sh methods tree_size
set -euo pipefail
cd "$(dirname "$0")/.."
out=runs/experiments  # One folder for all, so that a cell which two files share runs once.

for name in "$@"; do
    rm -rf "$out/tables" "$out/plots" "experiments/results/$name"
    .venv/bin/jspec run "experiments/$name.toml" --out "$out"
    .venv/bin/jspec report "$out"
    mkdir -p "experiments/results/$name"
    find "$out/tables" "$out/plots" \( -name '*.md' ! -name 'categories.md' -o -name 'against_*.png' \) \
        -exec cp {} "experiments/results/$name" \;
    # These files ask about acceptance, so a live run's speeds are left out.
    cut -d '|' -f 1-4 "$out/tables/results.md" | sed 's/$/|/' >"experiments/results/$name/results.md"
done

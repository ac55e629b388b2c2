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
    for file in "$out"/tables/{results,differences,groups,details,round,paper,paper_likelihood,paper_score,causes,ceilings}.md \
        "$out"/plots/{against_*,likelihood,score}.png; do
        if [ -e "$file" ]; then cp "$file" "experiments/results/$name"; fi
    done
done

#!/usr/bin/env bash
# Run experiment files, and copy the tables and plots that README.md links to: experiments/refresh.sh methods tree_size
set -euo pipefail
cd "$(dirname "$0")/.."
out=runs/experiments  # One folder for all, so that a cell which two files share runs once.

for name in "$@"; do
    rm -rf "$out/tables" "$out/plots" "experiments/results/$name"
    .venv/bin/jspec run "experiments/$name.toml" --out "$out"
    .venv/bin/jspec report "$out"
    for file in $(grep -oP "\(results/$name/\K[^)]+" experiments/README.md | sort -u); do
        if [[ $file == *.png ]]; then kind=plots; else kind=tables; fi
        install -D -m 644 "$out/$kind/$file" "experiments/results/$name/$file"
    done
done

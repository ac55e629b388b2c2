import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ORACLES = ROOT.parent / "shared" / "oracles"
needs_oracles = pytest.mark.skipif(not ORACLES.is_dir(), reason="the EAGLE authors' reference results are not here")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The shipped head's target. Reference tokens hold for one set of weights, and a branch can move.
SMOLLM2_COMMIT = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def edit_json(path, **changes):
    """Set keys of a JSON object. A value of ... removes its key."""
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not ...}))

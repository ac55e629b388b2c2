"""Copy the examples out of a release's docs, for tests/test_docs.py.

python -m tests.release.write_examples CHECKOUT_OF_THE_RELEASE NEW_FOLDER
"""

import sys
from pathlib import Path

from tests.support.examples import examples_of

checkout, out = map(Path, sys.argv[1:])
for pattern in ("README.md", "docs/*.md", "experiments/README.md", "jspec/heads/shipped/README.md"):
    for page in checkout.glob(pattern):
        if examples := examples_of(page):
            copy = out / page.relative_to(checkout)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text("\n".join(f"```{kind}\n{code}```\n" for kind, code in examples))

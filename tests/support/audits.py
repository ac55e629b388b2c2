"""The audit with fewer samples, which take most of its time."""

from unittest import mock

import jspec

ENOUGH = 1536  # The tests plant faults in the sampled law, and this many find each of them.
FEW = 128  # Where the law is not in question: `match` must give plain sampling's very text.


def short_audit(*method, samples=ENOUGH, **options):
    with mock.patch("jspec.evaluation.audit.SAMPLES", samples):
        return jspec.audit(*method, **options)

"""The audit with too few samples to find a bias in the sampled law. A test of that law needs the whole audit."""

from unittest import mock

import jspec

FEW = 128


def short_audit(*method, samples=FEW, **options):
    with mock.patch("jspec.evaluation.audit.SAMPLES", samples):
        return jspec.audit(*method, **options)

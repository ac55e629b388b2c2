import pytest

from pallas_kernels.back_ends import unmet_need


def skip_unless_supported(kernel, head_size, dtype):
    if need := unmet_need(kernel, head_size, dtype):
        pytest.skip(f"{kernel} needs {need}; `make test-cuda` has a JAX that is new enough")


# Mosaic GPU takes only bfloat16.
BACK_ENDS = [
    *((kernel, dtype) for kernel in ("xla", "pallas") for dtype in ("float32", "bfloat16")),
    ("mosaic", "bfloat16"),
]

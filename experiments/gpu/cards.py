"""A card's memory bandwidth, from the name that its driver gives it."""

import re

# Terabytes per second, from NVIDIA's data sheets. The first pattern that matches counts.
_BANDWIDTHS = {
    "B200": 8.0,
    "GH200": 4.0,
    "H200": 4.8,
    "H100 NVL": 3.9,
    "H100 PCIe": 2.0,
    "H100": 3.35,
    "A100.*40GB": 1.555,
    "A100.*PCIe": 1.935,
    "A100": 2.039,
    "L40S?": 0.864,
    "RTX 5090": 1.792,
    "RTX 4090": 1.008,
    "RTX 3090": 0.936,
    "RTX A6000": 0.768,
    "A10G?": 0.6,
    "L4": 0.3,
}


def bandwidth_of(name):
    """Bytes per second, or None for a card that is not listed or is cut into MIG slices."""
    known = (rate * 1e12 for pattern, rate in _BANDWIDTHS.items() if re.search(rf"\b{pattern}\b", name, re.IGNORECASE))
    return None if "MIG" in name else next(known, None)

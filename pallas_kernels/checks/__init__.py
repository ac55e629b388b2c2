"""Check and time the back ends on the device at hand."""

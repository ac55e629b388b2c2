"""Which kernels run on this device."""

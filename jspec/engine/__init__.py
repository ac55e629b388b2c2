"""The host side: requests, slots, streaming, and the choice of tree."""

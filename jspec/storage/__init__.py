"""Atomic files, locks, identities and migrations."""

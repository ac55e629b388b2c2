"""The records and protocols of a round, and sampling."""

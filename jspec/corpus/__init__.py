"""Write a corpus: from rows that have their replies, by the target here, or by a server."""

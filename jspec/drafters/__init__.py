"""One file for each drafter."""

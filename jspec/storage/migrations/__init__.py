"""The version of each stored format, and the numbered steps that bring an older header up to it."""

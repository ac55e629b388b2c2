"""One file for each family of targets. `family_table` lists them."""

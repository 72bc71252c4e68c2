"""Finding the rows that repeat an earlier one. Start at `find_duplicates` in `search.py`."""

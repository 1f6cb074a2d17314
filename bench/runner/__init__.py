"""The benchmark runner. Each measurement is a row in `rows.py`."""

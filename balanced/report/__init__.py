"""Comparing runs: it reads their folders, and writes a table, an HTML page, CSV and JSON. It imports no torch."""

"""Puts the parts together: training, evaluation, checking and export, for the commands and for Python callers."""

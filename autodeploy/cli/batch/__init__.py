"""Batch jobs, which turn each row of a file into a result. docs/features/batch-jobs.md describes them.

No part holds more than a window of rows. The input is read once to check it, and again to run it.
"""

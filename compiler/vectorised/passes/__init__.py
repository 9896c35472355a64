"""Statements come in, and go out pruned and ordered, with a scan around each recurrence."""

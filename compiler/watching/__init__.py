"""Run the user's Python for a front end: note its reads, stop side effects, undo its changes."""

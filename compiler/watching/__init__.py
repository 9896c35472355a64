"""Run the user's Python for a front end: note what it reads, stop side effects, undo its changes."""

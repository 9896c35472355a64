"""The data that tracing hands to scheduling: ids, the log of events, and what each op means."""

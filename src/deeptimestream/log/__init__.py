"""The event log: its schema, period and files, the rule for repeats, merging, and a simulator."""

"""The options of a check, and a call as flat leaves."""

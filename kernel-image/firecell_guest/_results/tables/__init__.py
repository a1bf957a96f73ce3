"""Tables as data. Each library has a source that gives any window of a table as Arrow; all after that is shared."""

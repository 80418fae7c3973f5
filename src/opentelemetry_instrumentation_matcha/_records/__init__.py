"""The run file: its typed records, its one reader and its one writer. docs/run-file.md gives the format."""

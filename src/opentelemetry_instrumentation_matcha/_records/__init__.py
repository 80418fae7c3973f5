"""The run file: written by every entry point, and read by every command. docs/run-file.md gives its format."""

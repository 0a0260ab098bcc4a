"""The `pgjax` command."""

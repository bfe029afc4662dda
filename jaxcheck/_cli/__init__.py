"""The `jaxcheck` command."""

"""The `autodeploy` command."""

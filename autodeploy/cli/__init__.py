"""The `autodeploy` command.

`main.py` is the entry point, and `commands.py` parses the command line. It then imports the module that has the
subcommand's name, and calls its `run(args)`, which returns the exit status.
"""

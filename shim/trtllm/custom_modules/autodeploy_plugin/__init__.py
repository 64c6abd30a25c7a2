"""What `--custom_module_dirs` imports."""

from autodeploy.shim.trtllm.hooks import take_over_command

take_over_command()

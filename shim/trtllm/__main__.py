"""Prints the folder to give to `--custom_module_dirs`."""

from autodeploy.shim.trtllm.hooks import PLUGIN_FOLDER

print(PLUGIN_FOLDER)

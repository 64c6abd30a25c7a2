"""Tells which package some code comes from."""


def top_package(module_name: str) -> str:
    """Returns the first part of a module's dotted name, such as "torch" for "torch.nn.modules"."""
    return module_name.partition(".")[0]

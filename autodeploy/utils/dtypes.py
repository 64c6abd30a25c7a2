"""Names of PyTorch's data types."""


def dtype_name(dtype: object) -> str:
    """The name of a `torch.dtype` without its prefix, such as "bfloat16". This module does not import PyTorch."""
    return str(dtype).removeprefix("torch.")

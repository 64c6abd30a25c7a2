"""The Triton kernels, and the functions that launch them.

A launcher takes the operands of the op of the same name in `autodeploy.ops`, whose PyTorch definition says what it must
compute. `registry.py` lists the launchers of each op. The kernels share these words:

- A program is one instance of a kernel in its grid, as in Triton. A tile is the part of a tensor that a program works
  on at one time, and a `BLOCK_*` constant is a tile's size along one axis, as is usual in Triton.
- A block is a block of the KV cache, which holds `KV_BLOCK_SIZE` tokens. The exception is block scaling of quantized
  weights, where it is the weights that share one scale.
- A weight matrix has a row for each output feature. Its height is their number (N), and its depth is the number of
  input features (K). The width is that of the result, which is half the height when a gate and an up projection are
  fused.
- A code is the stored integer or FP8 value of a quantized weight.
- A variant is one compilation of a kernel. Triton makes one for each set of `tl.constexpr` values, and for the
  alignment of each pointer and integer that is not listed in `do_not_specialize`.
- wgmma is the tensor core instruction of Hopper, and mma.sync is the older one.
"""

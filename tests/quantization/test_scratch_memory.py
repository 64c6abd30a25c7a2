"""The large tensors of quantization share memory only with those that have been freed."""

from autodeploy.utils.tensors import empty_bytes, release_freed

SIZE = 3 << 20


def test_memory_is_reused_only_once_the_last_view_is_gone():
    release_freed()
    view = empty_bytes(3, SIZE // 3).fill_(7)[1]
    other = empty_bytes(SIZE).fill_(1)
    assert (view == 7).all()
    del view
    assert (empty_bytes(SIZE) == 7).all()
    release_freed()
    assert not empty_bytes(SIZE).any()
    assert (other == 1).all()

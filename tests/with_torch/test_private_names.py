import pytest
import torch

from loaderpool.torch import _private


@pytest.mark.parametrize("name", _private.NAMES)
def test_each_private_name_still_exists(name):
    assert getattr(_private, name) is not None


def test_the_private_attributes_of_instances_still_exist():
    assert {"_iterator", "_IterableDataset_len_called"} <= set(vars(loader := torch.utils.data.DataLoader([1])))
    assert loader._index_sampler is loader.batch_sampler and hasattr(_private.worker, "_worker_info")
    assert all(hasattr(torch.nn.Module(), name) for name in _private.HOOKS)
    eye = torch.eye(2)
    layouts = eye, eye.to_sparse(), eye.to_sparse_csr(), eye.to_sparse_csc()
    assert [len(_private.dense_parts(tensor)) for tensor in layouts] == [1, 2, 3, 3]
    storage = torch.ones(2).untyped_storage()
    assert _private.untyped(_private.typed(storage, torch.float32)).data_ptr() == storage.data_ptr()


def test_loader_works_when_they_have_all_gone(run):
    run("""
        import pkgutil, numpy as np, torch
        resolve = pkgutil.resolve_name
        pkgutil.resolve_name = lambda name: resolve(name + "_gone" * name.startswith("torch"))
        from loaderpool import Loader
        for workers in 0, 2:
            (batch,) = Loader([(np.ones(2), torch.ones(3))] * 2, 2, num_workers=workers)
            assert [part.shape for part in batch] == [(2, 2), (2, 3)]
        from loaderpool.torch import _private
        assert not any(hasattr(_private, name) for name in _private.NAMES)
    """)

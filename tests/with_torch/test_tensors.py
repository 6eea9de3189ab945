"""Tensors of every kind arrive whole, and stay as they arrived."""

import copy
import gc
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import PIL.Image
import pytest
import scipy.sparse
import torch
from support import Made, assert_same, image, slab_bytes
from tensordict import TensorDict
from torch.nn.utils.rnn import pack_sequence
from torchvision import tv_tensors

from loaderpool import Loader, SharedList
from loaderpool._native.leaves import is_leaf
from loaderpool.torch import DataLoader, _tensors

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|experimental|deprecated|invariant)")


@pytest.fixture(params=["exchange table", "capsules"], autouse=True)
def _either_way_of_reading_tensors(request, monkeypatch):
    """Older versions of torch offer only capsules."""
    if request.param == "capsules":
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    _tensors.describe_to_core()
    yield
    monkeypatch.undo()
    _tensors.describe_to_core()


def send(value):
    (received,) = DataLoader(Made(1), collate_fn=lambda _: value, num_workers=1)
    return received


@pytest.mark.parametrize("size", [0, 3, 20_000])
def test_every_dtype(size):
    names = f"{_tensors._SHARED_WITH_NUMPY} {_tensors._CARRIED_AS_INTEGERS} bits8 uint4".split()
    dtypes = [getattr(torch, name) for name in names if hasattr(torch, name)]  # torch 2.6 lacks one
    sent = [torch.randint(2, (size, 16), dtype=torch.uint8).view(dtype) for dtype in dtypes]
    exports_float8 = torch.__version__ >= "2.14"  # 2.6 doesn't, and those go the general way
    assert all(is_leaf(each) for each in sent[:-2] if exports_float8 or "float8" not in str(each.dtype))
    for ours, theirs in zip(send(sent), sent):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert not size or torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.mark.parametrize("side", [2, 40])
def test_dense_layouts_are_kept_and_other_views_compacted(side):
    base = torch.randn(2, 3, side, side)
    dense = [base.contiguous(memory_format=torch.channels_last), base.permute(3, 1, 0, 2), base[1], base[0, 0, 0, 0]]
    views = [base[..., ::2], torch.randn(100_000)[5:7], torch.tensor(1).bfloat16()]
    lazy = [
        torch.tensor([1j]).conj(),
        torch.tensor([1j]).conj().imag,
        torch.tensor([1j, 2j]).conj().imag,
        torch._efficientzerotensor(3),
    ]
    received = send([dense, views, lazy])
    assert_same(
        received,
        [dense, views, [torch.tensor([-1j]), torch.tensor([-1.0]), torch.tensor([-1.0, -2.0]), torch.zeros(3)]],
    )
    assert [tensor.stride() for tensor in received[0]] == [tensor.stride() for tensor in dense]
    for tensor in *received[0], *received[1]:
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
        tensor.detach_().zero_()


class Tagged(torch.Tensor):
    pass


def test_subclasses_and_gradients():
    boxes = tv_tensors.BoundingBoxes(torch.ones(9000, 4)[:2], format="XYWH", canvas_size=(5, 6))
    tagged = torch.ones(3).as_subclass(Tagged)
    tagged.tag = "kept"
    sent = [boxes, tagged, torch.nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True)]
    received = send(sent)
    assert_same(received, sent)
    assert (received[0].format, received[0].canvas_size, received[1].tag) == (boxes.format, (5, 6), "kept")
    assert received[0].untyped_storage().nbytes() == 32
    with pytest.raises(pickle.PicklingError, match=r"batch\['loss'\].*detach"):
        send({"loss": sent[3] * 2})


def test_other_layouts_and_containers():
    dense, parts = torch.eye(3), [torch.ones(3, 2), torch.ones(1, 2)]
    sent = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "nested": torch.nested.nested_tensor(parts),
        "jagged": torch.nested.nested_tensor(parts, layout=torch.jagged),
        "quantized": torch.quantize_per_tensor(dense, 0.5, 0, torch.qint8),
        "meta": dense.to("meta"),
        "packed": pack_sequence(parts),
        "tensordict": TensorDict({"a": dense}, batch_size=[3], names=["row"]),
        "picture": PIL.Image.new("RGB", (200, 100), "red"),
        "scipy": scipy.sparse.eye(3).tocsr(),
    }
    got = send(sent)
    assert [type(value) for value in got.values()] == [type(value) for value in sent.values()]
    assert all(got[name].layout == sent[name].layout for name in ("coo", "csr", "nested", "jagged"))
    assert got["coo"].is_coalesced() and got["meta"].is_meta
    assert_same([got["coo"].to_dense(), got["csr"].to_dense(), got["quantized"].dequantize()], [dense] * 3)
    assert_same([list(got["nested"].unbind()), list(got["jagged"].unbind())], [parts] * 2)
    assert_same(got["packed"], sent["packed"])
    assert (got["tensordict"].names, got["tensordict"]["a"].tolist()) == (["row"], dense.tolist())
    assert got["picture"].tobytes() == sent["picture"].tobytes() and (got["scipy"] != sent["scipy"]).nnz == 0


def test_forking_pickler_registrations_are_honoured(monkeypatch):
    monkeypatch.setitem(ForkingPickler._extra_reducers, Made, lambda made: (str, (made.size,)))
    assert send(Made(7)) == "7"


def shared_after_numpy(tensor):
    array = tensor.numpy()
    tensor.share_memory_()
    return array


def saved_for_backward(tensor):
    return (tensor * torch.ones((), requires_grad=True)).grad_fn


KEEPERS = {
    "view": (lambda t: t[1:, ::2], torch.clone),
    "detach": (torch.Tensor.detach, torch.clone),
    "numpy": (torch.Tensor.numpy, np.copy),
    "dlpack": (np.from_dlpack, np.copy),
    "storage": (torch.Tensor.untyped_storage, lambda s: torch.empty(0).set_(s).clone()),
    "share_memory_": (shared_after_numpy, np.copy),
    "autograd": (saved_for_backward, lambda node: node._saved_self.clone()),
}


@pytest.mark.parametrize("name", KEEPERS)
@pytest.mark.parametrize("side", [2, 128])
@pytest.mark.sweep(3)
def test_a_kept_batch_never_changes(name, side):
    keep, read = KEEPERS[name]
    with DataLoader(Made(120, lambda i: torch.full((side, side), float(i))), 2, num_workers=2) as loader:
        kept = [keep(batch) for number, batch in enumerate(loader) if number % 10 == 0]
        assert len(list(loader)) == 60
    assert [(read(value).min() // 2 * 2, read(value).max()) for value in kept] == [
        (i, i + 1) for i in range(0, 120, 20)
    ]


def test_kept_labels_keep_no_image_and_saving_writes_one_tensor():
    loader = DataLoader(Made(800, lambda i: (*image(i), torch.zeros(50_000))), 2, num_workers=2)
    labels = [label for _, label, _ in loader]
    pixels, file = next(iter(loader))[0], io.BytesIO()
    torch.save(pixels, file)
    assert file.tell() < pixels.nbytes + 4096 and torch.equal(copy.deepcopy(pixels), pixels)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True), pixels)
    del pixels
    gc.collect()  # torch 2.6's save leaves a cycle
    loader.close()
    assert slab_bytes() == 0 and torch.cat(labels).tolist() == list(range(800))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{"batch_size": 3}, {"batch_size": None}, {"collate_fn": lambda batch: batch[0]}])
def test_a_reused_tensor_is_safe_and_stays_resizable(workers, options):
    buffer = torch.zeros(9000)
    batches = list(DataLoader(Made(12, buffer.fill_), num_workers=workers, **options))
    assert torch.cat([batch.reshape(-1, 9000) for batch in batches])[:, -1].tolist() == list(range(12))
    buffer.resize_(20_000)


def test_loader_leaves_tensors_as_tensors():
    (batch,) = Loader(SharedList([(torch.ones(9)[:2], np.ones(2), 1)] * 2), 2, num_workers=1)
    assert_same(batch, [torch.ones(2, 2), np.ones((2, 2)), np.array([1, 1])])


def test_axes_of_size_one_keep_their_strides():
    sent = [
        torch.randn(32, 1, 28, 28),
        torch.randn(4, 1),
        torch.randn(2, 1, 3, 3).to(memory_format=torch.channels_last),
    ]
    assert [tensor.stride() for tensor in send(sent)] == [tensor.stride() for tensor in sent]

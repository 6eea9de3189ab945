import logging
import pickle
import random
import tracemalloc
from collections import deque
from itertools import chain

import numpy as np
import pytest
from support import METHODS, assert_same
from texts import documents, pieces

from loaderpool import Loader, Mix, Pack
from loaderpool._datasets import documents as reading


class Own:
    def __init__(self, items):
        self.items, self.fetched = items, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.fetched.append(index)
        return self.items[index]


def rows(pack):
    return [{key: values.tolist() for key, values in row.items()} for row in pack]


def test_a_row_is_what_the_manual_says():
    docs = [[1, 2, 3], [], [4, 5, 6, 7], [8, 9]]
    assert rows(Pack(docs, 4, pad=-1)) == [
        {"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 2, 0]},
        {"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 2, 0]},
        {"input_ids": [9, -1, -1, -1], "position_ids": [0, 0, 1, 2]},
    ]
    fields = [{"ids": doc, "labels": doc, "weight": [0.5] * len(doc)} for doc in docs]
    assert rows(Pack(fields, 6, split=False, pad={"weight": 1.5}))[1] == {
        "ids": [1, 2, 3, 0, 0, 0],
        "labels": [1, 2, 3, -100, -100, -100],
        "weight": [0.5, 0.5, 0.5, 1.5, 1.5, 1.5],
        "position_ids": [0, 1, 2, 0, 1, 2],
    }
    assert [Pack(fields, 4, pad=pad)[-1]["labels"][-1] for pad in (7, {"labels": 7})] == [-100, 7]
    assert rows(Pack([{"ids": [5], "attention_mask": [1]}], 2, pad=7))[0]["attention_mask"] == [1, 0]


def test_the_rows_cut_the_concatenation():
    for seed in range(200):
        docs, length = documents(seed, seed % 30, 12), 1 + seed % 9
        found = [piece for row in Pack(docs, length) for piece in pieces(row)]
        assert [*chain(*found)] == [*chain(*docs)]
        cuts = {*np.cumsum([len(doc) for doc in docs]), *range(0, sum(map(len, docs)), length)} - {0}
        assert {*np.cumsum([len(piece) for piece in found])} == cuts


@pytest.mark.parametrize("length", [7, 64, 200, 9000])
def test_whole_documents_go_by_best_fit_with_the_longest_first(length):
    for seed in range(20):
        docs, rooms = documents(seed, 40, length), []
        for size in sorted(filter(None, map(len, docs)), reverse=True):
            if best := min((room for room in rooms if room >= size), default=0):
                rooms.remove(best)
            rooms.append((best or length) - size)
        found = [pieces(row) for row in Pack(docs, length, split=False)]
        assert sorted(piece for row in found for piece in row) == sorted(filter(None, docs))
        assert sorted(length - sum(map(len, row)) for row in found) == sorted(rooms)


@pytest.mark.parametrize("split", [True, False])
def test_every_container_gives_the_same_batches(split, tmp_path):
    docs = documents(0, 40, 5)
    mapped = np.memmap(tmp_path / "tokens", np.uint16, "w+", shape=200)
    mapped[:] = np.arange(200)
    expected = list(Loader(Pack(docs, 8, split=split), 3, shortcuts=False))
    for spelling in [
        tuple(map(tuple, docs)),
        [np.array(doc, dtype) for doc, dtype in zip(docs, ["u1", "i2", ">i4", "u4", "u8"] * 8)],
        [np.repeat(doc, 2).astype(int)[::2] for doc in docs],
        [bytes(doc) for doc in docs],
        [{"input_ids": doc} for doc in docs],
        [mapped[doc[0] : doc[-1] + 1] if doc else mapped[:0] for doc in docs],
        Own(docs),
    ]:
        for lengths in None, np.array([len(doc) for doc in docs], np.uint8), map(float, map(len, docs)):
            loader = Loader(Pack(spelling, np.int64(8), lengths=lengths, split=split), 3)
            assert_same(list(loader), expected)
            assert ("gathered from a Pack" in str(loader.stats())) == (type(spelling) is not Own)


def test_an_array_of_equal_documents_and_one_long_run():
    tokens = np.arange(1, 25, dtype=np.uint16)
    assert rows(Pack(tokens.reshape(4, 6), 12))[1]["position_ids"] == [*range(6)] * 2
    assert rows(Pack([tokens], 12))[1] == {"input_ids": [*range(13, 25)], "position_ids": [*range(12)]}


@pytest.mark.parametrize("method", METHODS)
def test_workers_give_the_same_batches(method):
    def batches(**options):
        packs = [Pack(documents(seed, 300, 900), 1024, split=bool(seed)) for seed in range(2)]
        return list(Loader(Mix(packs, [2, 1], 70), 16, **options))

    assert_same(batches(num_workers=2, multiprocessing_context=method), batches(shortcuts=False))


def test_lengths_spare_the_pass_and_stay_the_users():
    own = Own(documents(1, 500, 5))
    lengths = np.array([len(doc) for doc in own.items])
    pack = Pack(own, 8, lengths=lengths)
    assert len(own.fetched) < 8 and lengths.tolist() == [len(doc) for doc in own.items]
    assert rows(pickle.loads(pickle.dumps(pack))) == rows(Pack(own.items, 8))


@pytest.mark.parametrize("split", [True, False])
def test_every_wrong_length_is_found_in_one_epoch(split):
    rng = random.Random(0)
    for seed in range(150):
        docs = documents(seed, 9, 3)
        lengths, wrong = [len(doc) for doc in docs], rng.randrange(9)
        lengths[wrong] = rng.choice([other for other in range(4) if other != lengths[wrong]])
        with pytest.raises(ValueError, match=f"Document {wrong} has {len(docs[wrong])} tokens.*`lengths` is wrong"):
            list(Loader(Pack([np.array(doc) for doc in docs], 4, lengths=lengths, split=split), 2))


def test_a_slow_pass_logs_its_progress(caplog, monkeypatch):
    Pack(documents(0, 300, 3), 4)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    monkeypatch.setattr(reading, "_LOG_EVERY", -1)
    Pack([[1]] * 300, 4)
    assert "read 256 of 300 documents" in caplog.text


def test_it_keeps_a_word_for_each_document():
    docs, lengths = np.broadcast_to(np.ones(3, np.uint16), (1_000_000, 3)), np.full(1_000_000, 3, np.int32)
    tracemalloc.start()
    try:
        pack = Pack(docs, 2048, lengths=lengths)
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(pack) == 1465 and kept < 9e6 and peak < 16e6


@pytest.mark.parametrize("split", [True, False])
def test_no_tokens_make_no_rows(split):
    for docs in [], [[], []], [{"a": [], "b": []}]:
        assert list(Loader(Pack(docs, 4, split=split, pad={"a": 1}), 2)) == []


@pytest.mark.parametrize(
    ("docs", "options", "text"),
    [
        ([[1], [1] * 5, [1] * 6], {"split": False}, "Document 1 has 5 tokens.*row of 4, like 1 more"),
        ([{"a": [1], "b": [1]}, {"a": [1, 2], "b": [1]}], {}, "fields of document 1 should have one length"),
        ([{"a": [1]}, {"b": [1]}], {}, r"Document 1 has the fields \['b'\]"),
        ([{"a": [1]}, {"a": [1], "b": [1]}], {"lengths": [1, 1]}, "Document 1 has the fields"),
        ([[1], None], {}, "Document 1 is null"),
        ([{"a": [1]}, {"a": None}], {}, "Field 'a' of document 1 is null"),
        ([[1], [2, None]], {}, "Document 1.*without nulls"),
        ([[1], [[2], [3, 4]]], {}, "Document 1 should be a 1-D"),
        ([[1], np.ones((2, 2))], {}, "Document 1 should be a 1-D"),
        ([[1], np.ma.masked_equal([2, 3], 3)], {}, "Document 1.*without nulls"),
        ([[1], deque([2])], {}, "Document 1 should be a 1-D"),
        ([[1], [2.5]], {}, "Document 1 has values that don't fit int64"),
        ([[1], np.array([2**63], np.uint64)], {}, "Document 1 has values that don't fit int64"),
        (["some text"], {}, "Document 0 is text"),
        ([{"a": [1], "id": 7}], {}, "Field 'id' of document 0.*other columns"),
        (np.arange(9), {}, r"pass \[tokens\]"),
        ([{"position_ids": [0]}], {}, "makes itself"),
        ({"train": [[1]]}, {}, "indexed by name"),
        (iter([[1]]), {}, "dataset should be a map-style"),
        ("tokens.bin", {}, "is a str"),
        (Mix([[[1]]], [1], 4), {}, "Pack each source"),
        ([[1]], {"length": 0}, "length should be"),
        ([[1]], {"length": 2**40}, "length should be at most"),
        ([[1]], {"split": "False"}, "split should be"),
        ([[1]], {"lengths": [1, 1]}, "lengths should have a number for each of the 1"),
        ([[1], [1]], {"lengths": [1, -1]}, r"lengths\[1\]"),
        ([[1]], {"lengths": [1.5]}, "lengths should be whole"),
        ([[1]], {"pad": None}, "pad should be a number"),
        ([[1]], {"pad": 0.5}, "can't be padded with 0.5"),
        ([[1]], {"pad": {"ids": 0}}, "pad has the key 'ids'"),
    ],
)
def test_bad_input_is_named(docs, options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        list(Loader(Pack(docs, **{"length": 4} | options), 2))


def test_an_index_out_of_range_raises():
    for index in 2, -3:
        with pytest.raises(IndexError, match=f"index {index} is out of range"):
            list(Loader(Pack([[1] * 8], 4), 2, sampler=[0, 1, 0, index]))


def test_a_source_whose_length_has_changed_is_named():
    docs = [[1], [2]]
    loaders = Loader(Pack(docs, 4)), Loader(Mix([docs], [1], 4))
    docs.append([3])
    for loader in loaders:
        with pytest.raises(ValueError, match="had 2 .*, and has 3"):
            list(loader)

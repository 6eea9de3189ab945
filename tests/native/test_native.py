"""The channel and the span decoder, on whole, cut and corrupt input."""

import os
import pickle
import random
import socket

import numpy as np
import pytest
from support import assert_same, once_polling

from loaderpool._batch import codec
from loaderpool._native.channel import Channel, FrameError, wait
from loaderpool._native.descriptor import Descriptor, memory_file, socket_pair
from loaderpool._native.memory import BUSY, FREE, Lease, Slab, Tally
from loaderpool._native.messages import Message
from loaderpool._native.spans import Reader


def channels():
    return [Channel(end, blocking=False) for end in socket_pair()]


NUMBERS = [name for name in dir(Message) if type(getattr(Message(0), name)) is int]


def fields(message):
    return {name: getattr(message, name) for name in [*NUMBERS, "body", "notes"]}


def message_with(values, descriptor=None):
    message = Message(0, descriptor=descriptor)
    for name, value in values.items():
        setattr(message, name, value)
    return message


def random_frames(rng, count, largest):
    return [
        {name: rng.getrandbits(63) for name in NUMBERS}
        | {name: rng.randbytes(rng.choice([0, 10, largest])) for name in ("body", "notes")}
        for _ in range(count)
    ]


def test_pickle_carries_every_field_of_a_message():
    (values,) = random_frames(random.Random(0), 1, 100)
    assert "load_ns" in values and fields(pickle.loads(pickle.dumps(message_with(values)))) == values


def test_frames_and_descriptors_stay_together_through_a_full_socket():
    rng, (sender, receiver), received, inodes = random.Random(0), channels(), [], []
    sent = random_frames(rng, 60, 400_000)
    for frame in sent:
        file = memory_file(b"test") if rng.random() < 0.5 else None
        inodes.append(file and os.fstat(file.fd).st_ino)
        sender.send(message_with(frame, file))
        if file:
            file.close()
    assert sender.backlog
    while len(received) < len(sent):
        sender.flush()
        assert wait((receiver.socket,), 5)
        received += receiver.receive()
    assert [fields(frame) for frame in received] == sent
    assert [frame.descriptor and os.fstat(frame.descriptor.fd).st_ino for frame in received] == inodes
    assert not any(os.get_inheritable(frame.descriptor.fd) for frame in received if frame.descriptor)


@pytest.mark.parametrize("reused", [False, True])
def test_a_descriptor_that_another_thread_closes_in_a_wait_is_not_ready(reused):
    (watched, _peer), (alarm, ringer), other = socket_pair(), socket_pair(), memory_file(b"always readable")
    number = watched.fd

    def close():
        watched.close()
        if reused:
            os.dup2(other.fd, number)
        os.write(ringer.fd, b"!")

    closer = once_polling(close)
    assert wait((watched, alarm), 60) == [alarm]
    closer.join()
    if reused:
        os.close(number)


def wire_bytes(frames):
    sender, receiver = channels()
    for frame in frames:
        sender.send(message_with(frame))
    return os.read(receiver.socket.fd, 10**6)


def feed(data, rng):
    ours, theirs = socket.socketpair()
    with ours:
        receiver, frames = Channel(Descriptor(theirs.detach()), blocking=False), []
        while data:
            cut = rng.randint(1, 200)
            ours.sendall(data[:cut])
            data = data[cut:]
            frames += receiver.receive()
    frames += receiver.receive(drain=True)
    assert receiver.ended
    return [fields(frame) for frame in frames]


def test_the_frame_reader_on_cut_and_corrupt_input():
    rng = random.Random(1)
    for _ in range(500):
        frames = random_frames(rng, 4, 300)
        data = wire_bytes(frames)
        assert feed(data, rng) == frames
        prefix = feed(data[: rng.randrange(len(data))], rng)
        assert prefix == frames[: len(prefix)] and len(prefix) < 4
        header, damaged = len(wire_bytes([{}])), bytearray(data)
        damaged[len(wire_bytes(frames[:1])) + rng.randrange(header)] ^= 1 << rng.randrange(8)
        with pytest.raises(FrameError):
            feed(bytes(damaged), rng)
        with pytest.raises(FrameError):
            feed(rng.randbytes(500), rng)


def test_the_span_decoder_on_cut_and_corrupt_input():
    rng = random.Random(2)
    value = [np.arange(24.0).reshape(2, 3, 4).T, np.zeros((0, 3)), np.array(1), np.ones(3, "U2")]
    writer = codec.encode(value)
    message, names = writer.to_bytes(), [writer.name(array) for array in value]
    assert_same(codec.decode(message, len(message)), value)
    table = sum(array.nbytes for array in value)
    words = [*range(table, len(message) - len(writer.structure) - 32, 8), *range(len(message) - 32, len(message), 8)]
    refused = 0
    for _ in range(20_000):
        damaged = bytearray(message)
        for offset in rng.sample(words, rng.randint(1, 3)):
            word = rng.choice([0, 1, -1, 8, 33, 255, 2**31, 2**62, -(2**63), 2**63 - 1, rng.randrange(-99, 999)])
            damaged[offset : offset + 8] = word.to_bytes(8, "little", signed=True)
        size = rng.choice([len(message), len(message), rng.randrange(-5, len(message) + 5)])
        try:
            reader = Reader(bytes(damaged), size, False)
            leaves = [reader.leaf(name) for name in [*names, rng.randrange(-9, 400)][: rng.randint(4, 5)]]
        except ValueError:
            refused += 1
        else:
            assert all(leaf.nbytes <= len(message) for leaf in leaves)
    assert 10_000 < refused < 20_000


def test_a_slab_is_sealed_and_leased_once():
    file = memory_file(b"loaderpool-slab")
    file.fix_size(8192)
    with pytest.raises(PermissionError):
        os.ftruncate(file.fd, 0)
    slab, tally = Slab(file), Tally()
    with pytest.raises(ValueError, match="doesn't hold"):
        Lease(slab, 10, tally)
    slab.claim(10)
    lease = Lease(slab, 10, tally)
    for size in 10, 8192:
        with pytest.raises(ValueError, match="doesn't hold"):
            Lease(slab, size, tally)
    slab.reclaim()
    assert slab.state == BUSY
    del lease
    assert slab.state == FREE


def test_a_descriptor_never_closes_a_file_that_took_its_number():
    ours = memory_file(b"test")
    with open(os.devnull) as other:
        number = os.dup2(other.fileno(), ours.fd)
    assert number >= 200 and not ours.intact()
    ours.close()
    os.close(number)

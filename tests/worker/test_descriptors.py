"""Files and connections that were open before the fork."""

import http.client
import http.server
import os
import select
import socket
import tempfile
import zipfile

import pytest
from support import At, Made, flat, full_text, kill_self

from loaderpool import Feed, Loader, get_worker_info

pytestmark = pytest.mark.fork


class Reads:
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        yield get_worker_info() and self.file.read(1)[0]


@pytest.mark.parametrize("mode", ["rb", "r+b", "a+b"])
def test_each_worker_reads_on_from_where_the_file_was(mode, tmp_path):
    (tmp_path / "file").write_bytes(bytes(range(9)))
    with open(tmp_path / "file", mode, 0) as file:
        (tmp_path / "file").unlink(), file.seek(2)
        dataset = Made(2, lambda _: (file.read(1)[0], os.get_inheritable(file.fileno())))
        assert list(Loader(dataset, None, num_workers=2)) == [(2, False)] * 2
        assert flat(Loader(Reads(file), num_workers=2)) == [2, 2] and file.tell() == 2


@pytest.mark.parametrize("wrap", [lambda file: file, lambda file: zipfile.ZipFile(file, "w")])
def test_a_binary_file_that_the_dataset_has_just_written(wrap):
    with tempfile.TemporaryFile() as file:
        file.write(bytes(9)), file.flush()
        fd = file.fileno()
        dataset = Made(2, lambda _: os.lseek(fd, -1, os.SEEK_CUR))
        dataset.store = wrap(file)
        assert flat(Loader(dataset, num_workers=2)) == [8, 8]
        dataset.store.close()


@pytest.mark.parametrize("mode", ["w", "w+", "a", "a+", "wb", "ab", "a+b"])
def test_a_log_that_all_workers_write(mode, tmp_path):
    with open(tmp_path / "log", mode) as log:

        def write(index):
            log.write(b"%d\n" % index if "b" in mode else f"{index}\n"), log.flush()
            return index

        write(-1), list(Loader(Made(40, write), 4, num_workers=3)), write(40)
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(-1, 41))


class Lines:
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        me = get_worker_info()
        self.file.seek(0)
        return (int(line) for line in self.file if int(line) % me.num_workers == me.id)


def test_a_text_file_that_a_stream_has_just_written():
    with tempfile.TemporaryFile("w+") as file:
        print(*range(40_000), sep="\n", file=file, flush=True)
        assert sorted(flat(Loader(Lines(file), 100, num_workers=2))) == list(range(40_000))


def test_captured_output(capfd):
    os.write(1, b"x")
    list(Loader(Made(40, lambda _: os.write(1, b"x")), 4, num_workers=3))
    assert capfd.readouterr().out == "x" * 41


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_GET(self):
        self.send_response(200), self.send_header("Content-Length", "9"), self.end_headers()
        self.wfile.write(b"%03d %05d" % (int(self.path[1:]), self.client_address[1]))

    def log_message(self, *_):
        pass


class Remote:
    """Gives the server's reply, which has the index and the port that it came from."""

    def __init__(self, port, checks):
        self.connection, self.checks = http.client.HTTPConnection("127.0.0.1", port), checks
        self.connection.connect()
        self.port = self.connection.sock.getsockname()[1]

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if self.checks and select.select([self.connection.sock], [], [], 0)[0]:  # as urllib3 does
            self.connection.close()
        self.connection.request("GET", f"/{index}")
        return [int(part) for part in self.connection.getresponse().read().split()]


@pytest.fixture
def remote(start):
    port = int(
        start("""
            import http.server, sys
            sys.path.insert(0, sys.argv[1])
            from test_descriptors import Echo
            server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo)
            print(server.server_port, flush=True)
            server.serve_forever()
        """, os.path.dirname(__file__)).readline()
    )  # fmt: skip
    made = []
    yield lambda checks: made.append(Remote(port, checks)) or made[-1]
    for each in made:
        each.connection.close()


def ports(loader):
    indices, used = zip(*loader)
    assert list(indices) == list(range(20))
    return set(used)


def test_a_client_that_checks_connects_anew_and_the_loop_keeps_its_connection(remote):
    used = ports(Loader(data := remote(checks=True), None, num_workers=2))
    assert len(used) == 2 and data.port not in used and data[5] == [5, data.port]


def test_one_that_does_not_fails_with_the_reason(remote):
    with pytest.raises(OSError) as caught:
        ports(Loader(remote(checks=False), None, num_workers=2))
    assert "connect in worker_init_fn" in full_text(caught.value)
    with pytest.raises(ZeroDivisionError) as caught:
        list(Loader(Made(1, lambda index: 1 / index), num_workers=2))
    assert "TCP" not in full_text(caught.value)


def test_a_lone_worker_keeps_it_unless_another_live_one_has_it(remote):
    train, validation = remote(checks=True), remote(checks=False)
    assert ports(Loader(train, None, num_workers=1)) == {train.port}
    with Loader(train, None, num_workers=1, persistent_workers=True) as loader:
        assert ports(loader) == {train.port} != ports(Loader(train, None, num_workers=1))
        assert ports(Loader(validation, None, num_workers=1)) == {validation.port}


class Opaque:
    """As a C library's client, which shows only its descriptor."""

    def __init__(self, fd):
        self.fd = fd

    def fileno(self):
        return self.fd

    def __call__(self, index):
        return os.write(self.fd, b"x")


def test_two_lone_workers_keep_a_connection_each():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as one,
        socket.create_connection(server.getsockname()) as two,
    ):
        options = {"num_workers": 1, "persistent_workers": True}
        first, second = (Loader(Made(2, Opaque(each.fileno())), **options) for each in (one, two))
        with first, second:
            assert flat(first) == flat(second) == [1, 1]


def test_so_does_a_feeds_feeder(remote):
    data = remote(checks=False)
    assert ports(Loader(Feed(lambda: map(data.__getitem__, range(20)), list), None, num_workers=2)) == {data.port}


def test_a_worker_that_replaces_a_dead_one_does_not(remote, tmp_path):
    data = remote(checks=True)
    dataset = Made(20, At(10, kill_self, tmp_path / "once", data.__getitem__))
    assert len(ports(Loader(dataset, None, num_workers=1, max_restarts=1))) == 2


def test_reading_a_closed_one_is_no_end_of_the_data_and_other_sockets_stay():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        with pytest.raises(OSError, match="not connected"):
            list(Loader(Made(2, lambda _: client.recv(1)), num_workers=2))
        here, there = socket.socketpair()
        with here, there:
            dataset = Made(2, lambda _: here.send(b"x") and server.getsockname()[1])
            assert flat(Loader(dataset, num_workers=2)) == [server.getsockname()[1]] * 2 and there.recv(2) == b"xx"

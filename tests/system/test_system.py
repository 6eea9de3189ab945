"""Tests that need more than Python and a compiler: strace, and the right to mount."""

import sys

import pytest


@pytest.mark.parametrize("arrays", [1, 100])
@pytest.mark.slow
@pytest.mark.alone
def test_a_batch_costs_a_handful_of_system_calls_however_many_tensors(run, tmp_path, arrays):
    source = f"""
        import os, torch
        from loaderpool.torch import DataLoader
        from support import Made
        sample = [torch.ones(5000)] + [torch.ones(10 + i) for i in range({arrays})]
        for number, batch in enumerate(DataLoader(Made(4000, lambda _: sample), 4, num_workers=2)):
            if number in (500, 900):
                os.access("MARK", os.F_OK)
    """
    run(source, launcher=("strace", "-f", "-qq", "-o", tmp_path / "trace", sys.executable))
    steady = (tmp_path / "trace").read_text().split('"MARK"')[1].splitlines()[1:-1]
    calls = [line.split()[1].partition("(")[0] for line in steady if "resumed>" not in line]
    assert 3 <= len(calls) / 400 < 8
    # One worker may still add the last slab that its prefetching can need.
    assert calls.count("memfd_create") <= 2 and calls.count("mmap") <= 2 * calls.count("memfd_create")


def test_a_tiny_dev_shm_is_enough(run):
    mount = 'mount -t tmpfs -o size=4m tmpfs /dev/shm && exec "$@"'
    source = """
        import shutil, torch
        from torch.utils.data import default_collate
        from loaderpool.torch import DataLoader
        from support import Made
        assert shutil.disk_usage("/dev/shm").total == 4 << 20
        for collate_fn in None, lambda batch: default_collate(batch):
            dataset = Made(64, lambda i: torch.full((3, 224, 224), i))
            loader = DataLoader(dataset, 16, num_workers=2, collate_fn=collate_fn)
            assert torch.cat([batch[:, -1, -1, -1] for batch in loader]).tolist() == list(range(64))
    """
    run(source, launcher=("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", sys.executable))

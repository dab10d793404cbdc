"""Descriptors and heap stay bounded. Run with -s for the figures."""

import os
import resource
import subprocess
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from workspaces import eventually, manifest

LIMIT = 512
MOST_KIB_PER_FILE = 5  # of heap, at the peak of an undo
MOST_KIB_WHILE_BUSY = 16 << 10  # of heap, above its size at rest


def usage(pid):
    """Descriptors, and KiB of heap. Pages of the store's map are the kernel's to reclaim."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return len(os.listdir(f"/proc/{pid}/fd")), int(status["RssAnon"].split()[0])


@contextmanager
def heap_samples(pid):
    """Yields a list that gains the heap's size in KiB every 50 ms. VmHWM would count the store's map too."""
    samples, finished = [usage(pid)[1]], threading.Event()

    def sample():
        while not finished.wait(0.05):
            samples.append(usage(pid)[1])

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        finished.set()
        thread.join()


def mount_with_few_descriptors(workspace, *flags):
    flags = [*flags, *([] if workspace.accelerated else ["--no-accelerator"])]
    workspace.cowfs(
        "mount", *flags, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (LIMIT, LIMIT))
    )
    pid = workspace.client.status()["pid"]
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (LIMIT, LIMIT)
    return pid


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("files", [int(os.environ.get("BOUNDS_FILES", 2000))])
def test_a_tree_is_walked_deleted_and_restored_with_512_descriptors(both, files):
    for number in range(files):
        directory = both / f"tree/{number // 2000}/{number // 3}" if number % 2 else both / "tree/flat"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / str(number)).write_text(f"{number}\n")
    before = manifest(both.under)
    pid = mount_with_few_descriptors(both)

    def measured(name, action):
        started = time.monotonic()
        result = action()
        print(f"{name} {files} files: {time.monotonic() - started:.1f} s; descriptors and KiB {usage(pid)}")
        return result

    assert measured("walk", lambda: manifest(both.path)) == before
    with both.client.turn():
        measured("delete", lambda: subprocess.run(["rm", "-r", both / "tree"], check=True))
    assert os.listdir(both.under) == []
    assert measured("undo", lambda: both.cowfs("undo", timeout=1000).returncode) == 0
    assert manifest(both.under) == before


def test_more_files_are_open_at_once_than_the_daemon_has_descriptors(both):
    mount_with_few_descriptors(both)
    fds = [os.open(both / str(number), os.O_RDWR | os.O_CREAT) for number in range(LIMIT + 100)]
    try:
        for number in range(200):
            os.unlink(both / str(number))
        for number, fd in enumerate(fds):
            os.write(fd, b"%d" % number)
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        assert [int(os.pread(fd, 9, 0)) for fd in fds] == list(range(len(fds)))
    finally:
        for fd in fds:
            os.close(fd)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("dry_run", [False, True])
def test_a_large_undo_has_a_bounded_peak_and_gives_its_memory_back(ws, dry_run):
    ws.sh("mkdir d; cd d; seq 15000 | split -l1 -a5")
    ws.mount().turn("find d -type f -delete")  # Their directory stays, so each file is planned by itself.
    ws.cowfs("unmount")  # In this daemon the plan would reuse what the deletes took, and show no growth.
    pid = ws.mount().client.status()["pid"]
    before = usage(pid)[1]
    with heap_samples(pid) as samples:
        assert ws.client.undo(dry_run=dry_run)["outcome"] == ("planned" if dry_run else "done")
    grown = usage(pid)[1] - before
    peak_per_file = (max(samples) - before) / 15000
    print(f"the heap's peak was {peak_per_file:.1f} KiB for each file")
    assert peak_per_file < MOST_KIB_PER_FILE
    eventually(lambda: usage(pid)[1] - before < grown * 0.75, 40)


def usage_at_rest(status):
    """Waits until held files are chunked and the journal is flushed, so that timing has no effect."""
    store = Path(status["store"])
    eventually(lambda: not [*store.glob("held/*"), *store.glob("journal.*")], 120)
    time.sleep(0.5)  # Memory is given back just after the last flush.
    return usage(status["pid"])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_nothing_grows_over_10000_turns(both):
    status = both.mount("--keep-turns", "100").client.status()
    samples = []
    peak = 0
    for number in range(1, 10_001):
        with both.client.turn(f"turn {number}"):
            (both / f"{number}.new").write_text(f"{number}\n")
            os.rename(both / f"{number}.new", both / f"f{number % 20}")
        if number % 50 == 0:
            assert both.client.undo()["outcome"] == "done"
        if number % 10 == 0:
            peak = max(peak, usage(status["pid"])[1])
        if number % 1000 == 0:
            samples.append(usage_at_rest(status))
    early, late = ([max(column) for column in zip(*part, strict=True)] for part in (samples[:5], samples[5:]))
    print(f"most descriptors and KiB of heap: {early} to turn 5,000 and {late} after", samples)
    print(f"KiB of heap at the peak: {peak}")
    assert peak <= early[1] + MOST_KIB_WHILE_BUSY
    assert late[0] <= early[0] + 8
    assert len(both.client.log(n=10_000)["turns"]) < 1000
    assert late[1] <= early[1] + 2048

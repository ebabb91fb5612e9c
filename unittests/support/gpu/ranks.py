"""Runs a function on several ranks: processes on a GPU, or the emulator's own ranks."""

import collections
import multiprocessing
import queue
import time
import traceback

import harness

from support.gpu.device import Device, emulator
from support.gpu.vendor import HostVendor

LONGEST_JOB_SECONDS = 150


class Rank:
    def __init__(self, index, inboxes, device):
        self.index, self.count, self.device = index, len(inboxes), device
        self.settings = harness.Settings()
        self.settings.set_timeout(3600 if emulator else 60)  # the emulator's clock is virtual
        self.nccl = None  # the path of the library, for groups that are to use the real one
        self.vendor = None  # of the latest group
        self.groups = []
        self._inboxes = inboxes
        self._early = collections.defaultdict(collections.deque)

    def exchange(self, value, members=None):
        """Every member's `value`, without the device."""
        members = tuple(members or range(self.count))
        for member in members:
            self._inboxes[member].put(((members, self.index), value))
        while not all(self._early[members, member] for member in members):
            sender, received = self._inboxes[self.index].get()
            if sender is None:
                raise PeerError
            self._early[sender].append(received)
        return [self._early[members, member].popleft() for member in members]

    def barrier(self):
        self.exchange(None)

    def group(self, members=None, names=None, outbox=1 << 16, staging=1 << 16):
        """Small buffers make tensors pass in several chunks."""
        members = list(members or range(self.count))
        place = members.index(self.index), len(members)
        if self.nccl:
            own_id = harness.Nccl.make_id(self.nccl) if self.index == members[0] else None
            self.vendor = harness.Nccl(self.nccl, self.exchange(own_id, members)[0], *place)
        else:
            self.vendor = HostVendor(*place, lambda value: self.exchange(value, members))
        arguments = (names or members, self.settings, self.device.stream, outbox, staging)
        self.groups.append(harness.Group(self.vendor, *arguments))
        return self.groups[-1]


class PeerError(Exception):
    """Another rank has failed, and says why."""


class EmulatedQueue:
    def __init__(self):
        self._items, self._filled = collections.deque(), emulator.Semaphore()

    def put(self, item):
        self._items.append(item)
        self._filled.release()

    def get(self):
        self._filled.acquire()
        return self._items.popleft()


def serve(index, inboxes, body, arguments):
    """Returns the rank's traceback, or None."""
    harness.use_device_of_rank(index)
    failure = None
    with Device() as device:
        rank = Rank(index, inboxes, device)
        try:
            body(rank, *arguments)
            device.synchronize()
            rank.barrier()
        except PeerError:
            pass
        except BaseException:
            failure = f"rank {index}: {traceback.format_exc()}"
            for inbox in inboxes:
                inbox.put((None, None))
        rank.groups.clear()
    return failure


def as_emulated_ranks(count, body, *arguments):
    inboxes, failures = [EmulatedQueue() for _ in range(count)], []
    emulator.run_ranks(count, lambda index: failures.append(serve(index, inboxes, body, arguments)))
    assert len(failures) == count
    assert not any(failures), "\n".join(filter(None, failures))


def serve_in_process(results, *arguments):
    results.put(serve(*arguments))


def as_processes(count, body, *arguments, seconds=LONGEST_JOB_SECONDS):
    context = multiprocessing.get_context("spawn")
    # A plain Queue sends from a thread, which cannot run while its rank waits inside the harness.
    manager = context.Manager()
    inboxes, results = [manager.Queue() for _ in range(count)], context.Queue()
    processes = [
        context.Process(target=serve_in_process, args=(results, index, inboxes, body, arguments))
        for index in range(count)
    ]
    deadline, waiting = time.monotonic() + seconds, count
    try:
        for process in processes:
            process.start()
        while waiting:
            statuses = [process.exitcode for process in processes]
            assert not any(statuses), f"a rank crashed: the exit statuses are {statuses}"
            assert time.monotonic() < deadline, "the ranks did not finish in time"
            try:
                failure = results.get(timeout=0.1)
            except queue.Empty:
                continue
            assert failure is None, failure
            waiting -= 1
    finally:
        for process in processes:
            process.join(0 if waiting else 10)
            process.kill()
            process.join()
        manager.shutdown()

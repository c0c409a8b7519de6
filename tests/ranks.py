"""Processes that form a gloo group on the loopback interface, and run functions on request."""

import contextlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
# The smaller groups skip processes, so that a rank in the group is not the rank in the world.
MEMBERS = {2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}
PATIENCE = 30  # seconds; gloo's own limit is longer, so that it cannot pass off a hang as an error


def _serve(process, folder, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    # With fewer cores than ranks, gloo's threads preempt a lock's holder and then spin on the lock.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    limit = timedelta(seconds=10 * PATIENCE)
    store = dist.FileStore(f"{folder}/store", 4)
    dist.init_process_group("gloo", store=store, rank=process, world_size=4, timeout=limit)
    groups = {size: dist.new_group(MEMBERS[size], limit) for size in (2, 3)}
    pipe.send_bytes(pickle.dumps((None, None)))
    while True:
        size, job, args = pickle.loads(pipe.recv_bytes())
        try:
            pipe.send_bytes(pickle.dumps((job(groups.get(size), *args), None)))
        except Exception:
            pipe.send_bytes(pickle.dumps((None, traceback.format_exc())))
            return  # as a script would, which releases the ranks that wait for this one


class Ranks:
    """Four processes. They start at the first job, and again after one that went wrong."""

    def __init__(self):
        self.stack, self.pipes = contextlib.ExitStack(), []

    def run(self, size, job, *args):
        """Each rank's `job(group, *args)`."""
        results, errors = zip(*self.attempt(size, job, *args))
        assert not any(errors), "\n".join(f"Rank {r}: {e}" for r, e in enumerate(errors) if e)
        return results

    def attempt(self, size, job, *args):
        """Each rank's result and its traceback, or "died" or "hung"."""
        if not self.pipes:
            self._start()
        pipes = [self.pipes[process] for process in MEMBERS[size]]
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((size, job, args)))
        return self._collect(pipes, PATIENCE)

    def stop(self):
        self.stack.close()
        self.pipes = []

    def _start(self):
        context = multiprocessing.get_context("forkserver")  # so that the slow imports happen once
        context.set_forkserver_preload(["torch", "torch_geometric", "dgl", "hypothesis", "pytest"])
        folder = self.stack.enter_context(tempfile.TemporaryDirectory())
        for number in range(4):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(number, folder, theirs), daemon=True)
            process.start()
            theirs.close()
            self.stack.callback(process.join)
            self.stack.callback(process.kill)
            self.pipes.append(ours)
        assert self._collect(self.pipes, 6 * PATIENCE) == [(None, None)] * 4

    def _collect(self, pipes, seconds):
        replies = []
        for pipe in pipes:
            try:
                if pipe.poll(seconds):
                    replies.append(pickle.loads(pipe.recv_bytes()))
                else:
                    replies.append((None, "hung"))
                    seconds = 0
            except (EOFError, ConnectionError):
                replies.append((None, "died"))
        if any(error for _, error in replies):
            self.stop()
        return replies

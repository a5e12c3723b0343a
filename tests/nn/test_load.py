"""Many calls, many threads, other processes, very large calls, and running out of memory."""

import multiprocessing
import os
import random
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import distributed

import fastrnn
from fastrnn.ops import log
from tests.support import ROOT
from tests.support.modules import any_module, assert_all_close, call, loss_of, sample, trace
from tests.support.targets import CPU, TARGETS, threads

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


def run_alone(program, **environment):
    prelude = "import torch, fastrnn\nfrom tests.nn.test_load import *\n"
    subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(program)],
        check=True,
        timeout=300,
        cwd=ROOT,
        env=os.environ | environment,
    )


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


@linux
def test_memory_stays_flat_over_ten_thousand_calls():
    rng, cell = random.Random(0), fastrnn.GRUCell(48, 16)
    layer = fastrnn.LSTM(8, 24, batch_first=True, bidirectional=True)
    pool, head = fastrnn.AttentionPooling(48), fastrnn.ManhattanHead(16)

    def rounds(count):
        for _ in range(count):
            x = torch.randn(rng.randint(1, 12), rng.randint(1, 30), 8)
            lengths = torch.randint(0, x.shape[1] + 1, (len(x),))
            h = cell(pool(layer(x, lengths=lengths)[0], lengths)[0])
            head(h, h.flip(0)).sum().backward()

    with threads(1):
        with CPU.serves():
            rounds(500)
        before = megabytes("VmRSS")
        rounds(2500)
    assert megabytes("VmRSS") - before < 8


def test_one_module_in_several_threads():
    layer, inputs = fastrnn.GRU(40, 300), [torch.randn(30, 1 + i % 3, 40) for i in range(12)]

    def gradients(x):
        return torch.autograd.grad(loss_of(layer(x)), list(layer.parameters()))

    with ThreadPoolExecutor(4) as pool, log.record() as choices:
        results = list(pool.map(gradients, inputs))
    assert {choice.backend for choice in choices} == {"cpu"}
    torch.testing.assert_close(results, list(map(gradients, inputs)))


def test_fewer_threads_than_asked_for():
    run_alone(
        """
        torch.get_num_threads = lambda: 4
        layer, x = fastrnn.LSTM(9, 500), torch.randn(40, 1, 9)
        ours = layer(x)
        with fastrnn.backend("reference"):  # torch's own LSTM goes wrong under this limit
            torch.testing.assert_close(ours, layer(x))
        """,
        OMP_THREAD_LIMIT="1",
    )


@linux
@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_fork_and_in_data_loader_workers():
    layer, x = fastrnn.GRU(16, 256).requires_grad_(False), torch.randn(50, 4, 16)

    def child(results):
        with CPU.serves():
            results.put(layer(x)[1].tolist())

    with threads(2):
        expected = layer(x)[1]  # starts OpenMP's threads, which a child does not have
        context = multiprocessing.get_context("fork")
        results = context.Queue()
        context.Process(target=child, args=(results,), daemon=True).start()
        torch.testing.assert_close(torch.tensor(results.get(timeout=60)), expected)
        loader = torch.utils.data.DataLoader(
            [x] * 3,
            batch_size=None,
            collate_fn=lambda x: layer(x)[1],
            num_workers=2,
            multiprocessing_context=context,
            timeout=60,
        )
        torch.testing.assert_close(list(loader), [expected] * 3)


@linux
@pytest.mark.parametrize("imported", ["before", "after"])
def test_the_first_call_may_come_in_a_forked_child(imported):
    program = f"""
import os, signal, torch
{"import fastrnn" * (imported == "before")}
torch.set_num_threads(2)
torch.randn(1000, 1000).exp()  # starts OpenMP's threads
if not os.fork():
    signal.alarm(60)
    import fastrnn
    with torch.no_grad():
        fastrnn.RNN(1, 8, bidirectional=True)(torch.randn(3000, 1, 1))
    os._exit(0)
print(os.wait()[1])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).strip() == b"0"


@linux
def test_a_failed_allocation_raises_and_leaves_the_module_usable():
    run_alone(
        """
        import resource
        layer, x = fastrnn.LSTM(2048, 2048).requires_grad_(False), torch.randn(600, 1, 2048)
        expected = layer(x[:2])
        limit = int(megabytes("VmSize") + 60) << 20
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
        with pytest.raises(MemoryError):  # the kernel's scratch memory
            layer(x)
        with pytest.raises(RuntimeError, match="allocate"):  # torch's, for the output
            layer(x.expand(600, 100, 2048))
        torch.testing.assert_close(layer(x[:2]), expected)
        """
    )


def _distributed_worker(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for kind in ("LSTM", "GRUCell", "pooling", "head"):
        torch.manual_seed(0)
        (ours, exact), shards = any_module(kind, CPU), [sample(kind), sample(kind)]
        wrapped = torch.nn.parallel.DistributedDataParallel(ours)
        with CPU.serves():
            trace(wrapped, (shards[rank],), call)
        (sum(loss_of(exact(x.double())) for x in shards) / 2).backward()
        assert_all_close(*([p.grad for p in m.parameters()] for m in (ours, exact)))
    distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path):
    torch.multiprocessing.spawn(_distributed_worker, (tmp_path / "store",), nprocs=2)


@pytest.mark.parametrize(
    "target", [t for t in TARGETS if not t.interpreted], ids=lambda t: t.backend
)
def test_more_than_two_to_the_31_gate_values(target):
    if target == CPU and os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 << 30:
        pytest.skip("needs 20 GB of memory")
    steps, batch, hidden = 129, 2**18, 11
    layer = fastrnn.LSTM(1, hidden, bidirectional=True, device=target.device)
    x = torch.randn(steps, batch, 1, device=target.device)
    lengths = torch.zeros(batch, dtype=torch.int64)  # the CPU never touches most of `saved`
    lengths[-1] = steps

    def last_row(x, lengths):
        state = layer(x, lengths=lengths)[1]
        results = [part[:, -1] for part in state]
        return *results, *torch.autograd.grad(loss_of(results), list(layer.parameters()))

    with target.serves():
        assert_all_close(last_row(x, lengths), last_row(x[:, -1:], lengths[-1:]))

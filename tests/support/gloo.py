"""Functions on real gloo workers. One launcher imports the libraries once, and forks the ranks."""

import datetime
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed import device_mesh

ROOT = Path(__file__).parents[2]


def on_workers(size, jobs):
    """`jobs` maps names to functions of a rank. Gives each one's results, or else its traceback."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs").write_bytes(cloudpickle.dumps(jobs))
        command = [sys.executable, "-m", __name__, folder, str(size)]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stderr
        ranks = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(size)]
    return {name: [results[name] for results in ranks] for name in jobs}


def succeeded(results):
    for rank, result in enumerate(results):
        assert not isinstance(result, Failure), f"rank {rank}: {result}"
    return results


class Failure(str):
    pass


def _reuse_groups():
    """Each gloo group has a thread that polls, and every job makes meshes of its own."""
    new_group, groups = device_mesh.new_group, {}

    def shared_group(ranks, **options):
        if tuple(ranks) not in groups:
            groups[tuple(ranks)] = new_group(ranks, **options)
        return groups[tuple(ranks)]

    device_mesh.new_group = shared_group


def _work(rank, size, folder, jobs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    timeout, store = datetime.timedelta(seconds=120), Path(folder, "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=timeout)
    _reuse_groups()
    results = {}
    for name, job in jobs.items():
        try:
            results[name] = job(rank)
        except Exception:
            results[name] = Failure(traceback.format_exc())
            # If the others now wait for this rank in vain, the results are never written.
            print(f"Rank {rank}, {name}: {results[name]}", file=sys.stderr, flush=True)
        dist.barrier()
    Path(folder, str(rank)).write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def _launch(folder, size):
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    jobs = pickle.loads(Path(folder, "jobs").read_bytes())
    torch.multiprocessing.start_processes(_work, (size, folder, jobs), size, start_method="fork")


if __name__ == "__main__":
    from tests.support import gloo  # Under its own name, `Failure` can be unpickled.

    gloo._launch(sys.argv[1], int(sys.argv[2]))

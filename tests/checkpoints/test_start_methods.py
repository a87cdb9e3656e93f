"""Loader processes that are not forked from the script, as from Python 3.14 on none is."""

import pytest
from launch import on_workers, plain, write

SCRIPT = """
import multiprocessing, os, random, subprocess, sys
import abreast, numpy as np, torch

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        return torch.randn(4).double() + np.random.rand() + random.random() + index / 48

def main(method, *words):
    multiprocessing.set_start_method(method)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(Noisy(), 6, True, num_workers=1)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    for _ in abreast.resume("saved", **parts).epochs(1) if words else range(1):
        for step, batch in enumerate(loader):
            optimizer.zero_grad()
            (loss := model(batch).sin().mean()).backward()
            optimizer.step()
            if "stop" in words and step == 2:
                # As a scheduler does, to all of the job's processes.
                subprocess.run(f"kill -TERM -{os.getpid()}", shell=True, start_new_session=True)
    print(loss.item())

if __name__ == "__main__":
    main(*sys.argv[1:])
"""


@pytest.mark.parametrize("method", ["forkserver", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_stopped_job_saves_and_goes_on_to_the_plain_result(method, tmp_path):
    script = write(tmp_path, SCRIPT)
    stopped = plain(script, method, "stop", cwd=tmp_path, check=False, start_new_session=True)
    assert stopped.returncode == 75, stopped.stderr

    resumed = on_workers(2, script, method, "resume", cwd=tmp_path)
    assert "at step 3" in resumed.stderr
    assert float(resumed.stdout) == pytest.approx(float(plain(script, "fork").stdout), abs=1e-12)

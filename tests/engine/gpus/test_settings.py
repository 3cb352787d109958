"""What is settled before a GPU trains: whether there is one, its share, its precision and the size of a group."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import raysim
from raysim.config.loading import load_config
from raysim.core import gpus
from raysim.core.precision import float32_precision
from raysim.engine.transport.backend import TrialBackend
from tests.engine.gpus.pretend import pretend_gpu

PLAIN_ON_GPU = {"resources.gpus_per_worker": 1, "resources.path": "plain"}
_WITH_A_COUNTED_GPU = """
import sys, ray, raysim
ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False)
run = raysim.run("quickstart", {"rounds": 1}, out=sys.argv[1], report=False, progress=False)
print(run.status, run.record["device"], run.record["notices"])
print([(finding.status, finding.advice) for finding in raysim.doctor() if finding.check == "GPUs"])
try:
    raysim.run("quickstart", {"resources.gpus_per_worker": 1}, out=sys.argv[1] + "-asked")
except raysim.ConfigError as error:
    print(error)
"""


@pytest.mark.skipif(torch.cuda.is_available() or sys.platform == "darwin", reason="needs Linux without a GPU")
@pytest.mark.slow
def test_a_gpu_that_only_ray_counts_is_passed_over_with_a_notice(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    printed = subprocess.check_output([sys.executable, "-c", _WITH_A_COUNTED_GPU, tmp_path / "run"], text=True)
    ran, checked, refused = printed.splitlines()[-3:]
    assert ran.startswith("finished cpu") and "So the workers train on CPUs" in ran
    assert checked.startswith("[('failure', 'Install a build")
    assert refused.startswith("resources.gpus_per_worker: 1 needs a GPU, and PyTorch")


def test_apples_gpu_is_never_taken_for_cuda(monkeypatch):
    with pretend_gpu():
        assert gpus.find_gpu_problem() is None
        monkeypatch.setattr(gpus.platform, "system", lambda: "Darwin")
        assert "Apple" in gpus.find_gpu_problem()


def test_a_trial_is_held_to_its_share_of_the_card():
    with pretend_gpu() as shares:
        TrialBackend().resolve(load_config("quickstart", {"resources.gpus_per_worker": 0.25}))
    assert shares == [0.25]


def flags():
    backends = torch.backends
    owners = (backends, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    return [owner.fp32_precision for owner in owners]


@pytest.mark.parametrize(
    "users_line",
    [
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
def test_precision_is_raysims_during_a_run_and_the_users_after_it(train, users_line):
    seen = set()

    class Looking(nn.Linear):
        def forward(self, x):
            seen.add(frozenset(flags()))
            return super().forward(x.flatten(1))

    with float32_precision(False):  # which undoes the line
        exec(users_line)
        before = flags()
        train("quickstart", {"rounds": 1, "model.name": lambda *_: Looking(64, 10), "resources.path": "plain"})
        assert flags() == before
        with float32_precision(True):
            assert flags()[1:4] == ["tf32"] * 3
    assert seen and all(each <= {"ieee", "none"} for each in seen)


def wide(input_shape, num_classes):
    """It has 4,000 weights or so, and keeps 2 MiB for a batch of 32: 256 channels of 8×8 floats."""
    return nn.Sequential(nn.Conv2d(1, 256, 1), nn.ReLU(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(256, num_classes))


def test_a_stacked_group_fits_its_activations_into_the_budget(train):
    def chosen(megabytes, batch):
        settings = {"rounds": 0, "model.name": wide, "client.batch_size": batch, "partition": {"kind": "iid"}}
        settings |= {"partition.clients": 10, "resources.gpus_per_worker": 1, "resources.group_memory_mb": megabytes}
        with pretend_gpu():
            resources = train("quickstart", settings).settings["resources"]
        return resources["path"], resources["group_clients"]

    # Those 2 MiB, and two gradients of that size, in the three quarters of the budget that graphs leave.
    assert chosen(64, 32) == ("stacked", 7)
    assert chosen(64, 16) == ("stacked", 15)
    assert chosen(8, 32)[0] == "plain"


@pytest.mark.parametrize(("setting", "expected"), [("auto", True), (False, False)])
def test_a_gpu_uses_deterministic_kernels_unless_they_are_turned_off(train, setting, expected):
    seen = set()

    class Looking(nn.Linear):
        def forward(self, x):
            if x.is_cuda:
                seen.add((torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark))
            return super().forward(x.flatten(1))

    config = ["quickstart", {} if setting == "auto" else {"resources.deterministic": setting}]
    with pretend_gpu():
        run = train(config, PLAIN_ON_GPU | {"rounds": 1, "model.name": lambda: Looking(64, 10)})
    assert seen == {(expected, not expected)}
    assert run.config.resources.deterministic is expected


def test_a_layer_without_a_deterministic_kernel_is_refused_with_the_setting(train):
    class Putting(nn.Linear):
        def forward(self, x):
            x.new_zeros(2).put_(x.new_zeros(1).long(), x.new_ones(1))
            return super().forward(x.flatten(1))

    overrides = PLAIN_ON_GPU | {"model.name": lambda: Putting(64, 10)}
    with pretend_gpu(), pytest.raises(raysim.ConfigError, match=r"put_\. .*resources\.deterministic=false"):
        train("quickstart", overrides)

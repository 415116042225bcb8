"""Pods, as Kubeflow's operator starts them: each with its variables, and a disk of its own."""

import shutil

import pytest
import yaml

from flame.checkpoint.folder import complete_steps
from flame.checkpoint.url import Url
from flame.config.loading import load_config
from tests.launch.support import ROOT, STEPS, logged_steps, pod_variables, results, write_tiny_job
from tests.support.ranks import free_port

STORE = Url("s3://corpus/run")


@pytest.mark.slow
def test_two_pods_are_preempted_and_one_finishes_their_run(start, tmp_path, s3, unbroken):
    def pod(name, variables):
        (disk := tmp_path / "pods" / name).mkdir(parents=True)
        flags = [*write_tiny_job(disk), "--job.dump_folder=run", f"--checkpoint.folder={STORE}"]
        return start("bash", ROOT / "train.sh", *flags, cwd=disk, OMP_NUM_THREADS=1, **variables)

    port = free_port()
    worker, master = (
        pod("worker", pod_variables(1, 2, port)),
        pod("master", pod_variables(0, 2, port)),
    )
    master.wait_until(lambda: logged_steps(tmp_path / "pods/master/run") >= 2)
    worker.process.terminate()
    worker.expect(75), master.expect(75)
    assert complete_steps(STORE)[-1] == logged_steps(tmp_path / "pods/master/run") < STEPS
    shutil.rmtree(tmp_path / "pods")

    assert "Resuming from" in pod("alone", pod_variables(0, 1, port, ranks=2)).expect(0)
    assert results(tmp_path / "pods/alone/run") == unbroken
    assert (STORE / f"export/step-{STEPS}/model.safetensors").read_bytes() == unbroken[1]


def test_the_example_manifest_gives_each_pod_a_command_that_loads(tmp_path, monkeypatch):
    spec = yaml.safe_load((ROOT / "examples/pytorchjob.yaml").read_text())["spec"]
    monkeypatch.chdir(tmp_path)
    (tmp_path / write_tiny_job(tmp_path)[1]).rename("job.toml")
    for replica in spec["pytorchReplicaSpecs"].values():
        (container,) = replica["template"]["spec"]["containers"]
        assert container["command"][:2] == ["flame", "train"]
        assert load_config(container["command"][2:]).checkpoint.folder.startswith("s3://")
        assert container["resources"]["limits"]["nvidia.com/gpu"] == int(spec["nprocPerNode"])

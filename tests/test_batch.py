"""Job scripts and configurations, for every kind of queue."""

import re
from pathlib import Path

import pytest

import voxelgram as vg
from voxelgram.cluster.batch import batch_cluster, read_config

DEPLOY = Path(__file__).parents[1] / "deploy"
MINIMAL = {"scheduler": "slurm", "cores": 2, "memory": "4GB", "walltime": "01:00:00"}


@pytest.mark.parametrize(
    ("name", "directives"),
    [
        ("slurm", ["#SBATCH -t 02:00:00", "#SBATCH --cpus-per-task=8", "#SBATCH --mem=30G"]),
        ("pbs", ["#PBS -l walltime=02:00:00", "ncpus=8:mem=30GB"]),
        ("sge", ["#$ -l h_rt=02:00:00", "#$ -pe smp 8", "#$ -l h_vmem=4G"]),
        ("lsf", ["#BSUB -W 02:00", "#BSUB -n 8", "#BSUB -M 32000"]),
    ],
)
def test_the_example_job_scripts_use_private_keys_and_retire_early(
    tmp_path, monkeypatch, name, directives
):
    monkeypatch.chdir(tmp_path)
    config = read_config(DEPLOY / f"{name}.yaml")
    config.options.update(interface="lo", shared_temp_directory=tmp_path)
    if name == "lsf":
        config.options["use_stdin"] = True  # or dask-jobqueue asks LSF for its version
    with batch_cluster(config, []) as cluster:
        script = cluster.job_script()
        for part in [*directives, " tls://127.0.0.1:", "--lifetime 6480s", "--nthreads 8"]:
            assert part in script
        key = Path(re.search(r"--tls-key (\S+)", script)[1])
        assert "PRIVATE KEY" in key.read_text()
        assert "PRIVATE KEY" not in script
        assert (key.stat().st_mode | key.parent.stat().st_mode) & 0o077 == 0
        assert cluster.scheduler.http_server.address == "127.0.0.1"
    assert not key.parent.exists()


def test_an_unquoted_walltime_is_not_read_as_a_number(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "scheduler: slurm\ncores: 1\nmemory: 2GB\nwalltime: 12:00:00\n"
    )
    config = read_config(tmp_path / "c.yaml")
    assert (config.options["walltime"], config.walltime_seconds) == ("12:00:00", 43200)
    assert read_config({**MINIMAL, "walltime": "1-00:00:30"}).walltime_seconds == 86430


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scheduler": "condor"}, "slurm, pbs, sge, lsf"),
        ({"memory": None}, "lacks memory"),
        ({"memory": 32}, "32GB"),
        ({"walltime": "1:30"}, r"\[D-\]HH:MM:SS"),
        ({"jobs": [4, 2]}, "fewest, most"),
        ({"security": False}, "over TLS"),
        ({"partition": "x"}, "unexpected keyword argument 'partition'"),
    ],
)
def test_a_bad_configuration_names_the_cause(cohort, tmp_path, change, message):
    config = {**MINIMAL, "interface": "lo", "shared_temp_directory": tmp_path, **change}
    with pytest.raises(vg.VoxelgramError, match=message):
        vg.classify(cohort, target="sex", cluster=config, quiet=True)

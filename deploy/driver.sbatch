#!/usr/bin/env bash
# Runs a voxelgram command as a job, which may itself submit workers:
#   sbatch deploy/driver.sbatch classify STORE --target DX --out results --cluster deploy/slurm.yaml
# Activate voxelgram's environment first; sbatch passes it on. If the job is requeued, it resumes.
#SBATCH --job-name=voxelgram-driver
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=08:00:00
#SBATCH --requeue

# exec, so that the queue's SIGTERM reaches voxelgram and it cancels its workers.
exec voxelgram "$@"

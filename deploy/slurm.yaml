# voxelgram classify STORE ... --cluster deploy/slurm.yaml
scheduler: slurm
jobs: 8                # a fixed count; [2, 20] grows and shrinks with the work
cores: 8               # of each job, which runs one worker
memory: 32GB           # of each job
walltime: "02:00:00"   # [D-]HH:MM:SS. Workers retire before it, and new jobs replace them

# Any other key goes to dask-jobqueue's SLURMCluster.
log_directory: voxelgram-logs
# queue: compute
# account: my-project
# interface: ib0       # the network that both the driver and the nodes have
# job_extra_directives: ["--constraint=avx2"]
# job_script_prologue: ["module load python"]
# shared_temp_directory: /shared/me   # for the TLS keys, if the nodes cannot see your home
# python: apptainer exec /shared/me/voxelgram.sif python

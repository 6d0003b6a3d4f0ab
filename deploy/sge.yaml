# See slurm.yaml for the common keys. Others go to dask-jobqueue's SGECluster.
scheduler: sge
jobs: 8
cores: 8
memory: 32GB
walltime: "02:00:00"   # HH:MM:SS
log_directory: voxelgram-logs
# SGE derives no request from cores and memory, and each site names these itself.
resource_spec: h_vmem=4G                  # usually for each core
job_extra_directives: ["-pe smp 8"]

# See slurm.yaml for the common keys. Others go to dask-jobqueue's LSFCluster.
scheduler: lsf
jobs: 8
cores: 8
memory: 32GB
walltime: "02:00"      # HH:MM
log_directory: voxelgram-logs
lsf_units: mb          # your site's LSF_UNIT_FOR_LIMITS
# queue: normal

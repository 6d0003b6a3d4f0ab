# See slurm.yaml for the common keys. Others go to dask-jobqueue's PBSCluster.
scheduler: pbs
jobs: [2, 8]           # between 2 and 8, as the work needs
cores: 8
memory: 32GB
walltime: "02:00:00"   # HH:MM:SS
log_directory: voxelgram-logs
# queue: workq
# resource_spec: select=1:ncpus=8:mem=32GB   # derived from cores and memory unless given

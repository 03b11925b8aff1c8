"""Submit, poll and cancel jobs, on SLURM through submitit or as local processes."""

# Trials run in a container that has Python and the study's libraries. The run directory, the data
# and the cache must be bound into it at their own paths.
partition: gpu
python: apptainer exec --nv --bind "$SCRATCH" "$SCRATCH/fsaug.sif" python
controller:           # it calls sbatch, so it runs outside the container
  python: $SCRATCH/venv/bin/python

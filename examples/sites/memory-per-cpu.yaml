# A site that requires --ntasks, --mem-per-cpu and --gpus-per-task, and whose GPU partition refuses
# jobs without a GPU. `true` computes the flag's value from the stage's resources.
partition: gpu
flags: {ntasks: true, mem-per-cpu: true, gpus-per-task: true}
cpu:                  # also the settings of a detached controller
  partition: compute

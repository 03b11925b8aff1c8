# A site that gives and bills whole nodes, and refuses --gres, --mem and job arrays.
partition: gpu-a100
node_gpus: 2          # a job runs one trial on each GPU of its node
flags: {gres: false, mem: false, array: false}
max_jobs: 20
cpu:                  # stages without a GPU stay off the GPU nodes
  partition: normal

#!/bin/bash
# Two nodes train and the third lends its cores. From this directory: sbatch slurm.sbatch
#SBATCH --job-name=points
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=10
set -euo pipefail

# A new secret for each job, which srun passes to every node.
POTLUCK_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex())')
export POTLUCK_TOKEN

srun --kill-on-bad-exit potluck launch \
    --train-hosts 2 --lend data:build --nproc-per-node 2 train.py --epochs 3

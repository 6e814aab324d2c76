#!/usr/bin/env bash
# scripts/train.sh [KEY=VALUE ...]   Trains with one rank per GPU, or one on the CPU. RANKS=N sets the number.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment train

ranks=${RANKS:-$(python -c 'import torch; print(max(torch.cuda.device_count(), 1))')}
exec torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --nproc-per-node "$ranks" \
  "$root/train.py" "$@"

name: deepspeed
zero_stage: 1

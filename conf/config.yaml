# The keys, their types and their defaults are in moe_layer/train/settings/config.py. The groups below refine them.
defaults:
  - moe_layer_schema
  - _self_
  - model: tiny
  - moe: null
  - lora: null
  - engine: fsdp

hydra:
  help:
    template: |
      Trains a Mixture-of-Experts language model.

        python train.py [KEY=VALUE ...]
        torchrun --nproc-per-node N train.py [KEY=VALUE ...]     once installed: torchrun ... -m moe_layer.train

      With no settings, a tiny Qwen3-MoE learns Python's standard library. The same command again resumes, and so
      does run.dir alone: a key that is not typed keeps the run's value.

      Data       data.path=corpus/                     a file, a folder or a glob: text, JSON, CSV, Parquet, Arrow
                 data.dataset=OWNER/NAME               a Hugging Face data set
                 data.mix.code.path=src/  data.mix.code.weight=3      one of several weighted sources
                 data.tokenizer=OWNER/NAME             the large presets need one
      Model      model=small                           pretrain a preset; model.config.num_hidden_layers=8 changes it
                 model=OWNER/NAME                      fine-tune an MoE from the hub, or from a folder
                 model=OWNER/NAME model.upcycle=true moe.num_experts=8 moe.top_k=2      upcycle a dense one
      LoRA       lora=experts  or  lora=experts_and_attention      train adapters, and freeze the rest
                 lora.rank=8  lora.alpha=16  lora.dropout=0.05  lora.adapter=FOLDER     start from a PEFT adapter
                 model.quantize=nf4                    hold the frozen experts in 4 bits
      Balancing  moe=load_loss  or  moe=loss_free  or  moe=none      moe.* sets any field of MoEConfig
      Scale      parallel.ep=8  parallel.rebalance_every=100  engine=deepspeed  optimizer.precision=lean
      Steps      train.steps=1000  or  train.epochs=3  train.seq_len=2048  train.global_batch_size=64
                 train.precision=bf16  optimizer.lr=3e-4  optimizer.schedule=wsd  optimizer.name=muon
      Output     run.dir=runs/first  checkpoint.every=500  checkpoint.keep_every=5000  wandb.mode=offline
      More runs  run.branch_from=CHECKPOINT            a copy of a run, changed only by what is typed
                 --multirun optimizer.lr=1e-3,3e-3     a run for each value

      On a GPU the job chooses its micro-batch and what to recompute. With the same settings, `moe-layer plan` shows
      that choice, and `moe-layer preview` shows the data.

      Presets:

      $APP_CONFIG_GROUPS
      --cfg job prints every key with its value. --config-dir DIR adds presets of your own.

# Fine-tuning: bin/train --config configs/finetune.yaml --init_from google/ddpm-cifar10-32 --data ~/photos
# The network, the diffusion settings and the image shape come from the model that is loaded.
train:
  fine_tune: true
  steps: 2000
  batch_size: 16
  learning_rate: 5e-5
  warmup_steps: 50
  summary_every: 10
  sample_every: 250
  checkpoint_secs: 300
evaluate:
  metrics: [fid, kid, nearest]
  features: dinov2
  num: 500

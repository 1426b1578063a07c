# For your own images: bin/train --config configs/images.yaml --data ~/photos
data:
  image_size: 64
  flip: true  # turn off for text, or anything else that mirroring would spoil
model:
  width: 64
  multipliers: [1, 2, 2, 4]
  blocks: 1
  attention_levels: [3]
  dropout: 0.1
diffusion:
  schedule: cosine
  prediction: v
  variance: fixedsmall
train:
  steps: 20000
  batch_size: 32
  log_sigma: [0.5, 1.4]  # add 0.7 to the mean each time the image's side doubles
  optimizer: muon
  weight_decay: 0.1
  learning_rate: 2e-3
  warmup_steps: 200
  learning_rate_decay: linear
  summary_every: 50
  sample_every: 500
  checkpoint_secs: 300
evaluate:
  metrics: [fid, kid, nearest]
  features: dinov2
  num: 500

# For your own images, on a laptop: bin/train --config configs/images_small.yaml --data ~/photos
data:
  image_size: 32
  flip: true  # turn off for text, or anything else that mirroring would spoil
model:
  width: 32
  multipliers: [1, 2, 2]
  blocks: 1
  attention_levels: []
  dropout: 0
diffusion:
  schedule: cosine
  prediction: v
  variance: fixedsmall
train:
  steps: 4000
  batch_size: 16
  log_sigma: [0.3, 1.4]  # add 0.7 to the mean each time the image's side doubles
  optimizer: muon
  weight_decay: 0.3
  learning_rate: 4e-3
  warmup_steps: 50
  learning_rate_decay: linear
  summary_every: 25
  sample_every: 500
  sample_count: 36
  checkpoint_secs: 60
evaluate:
  metrics: [fid, kid, nearest]
  features: dinov2
  num: 500

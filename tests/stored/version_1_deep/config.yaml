data: {source: images, image_size: 8}
model: {width: 4, multipliers: [1], blocks: 1, attention_levels: []}
train: {steps: 2, batch_size: 4, sample_every: 0}

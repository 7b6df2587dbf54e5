# For your own albums, with features of any scale: minutes on a CPU. Not from the paper.
task: albums
model: {encoder: cnn, attention: distas, standardise: true}
loss: {delta_quantile: 0.9995}
train: {epochs: 10}

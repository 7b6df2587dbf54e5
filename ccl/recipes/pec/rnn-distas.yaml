# RNN-DistAS on PEC, for which the paper gives no settings. These were chosen on the 244 validation albums,
# with CLIP features of unit length.
task: albums
model: {encoder: rnn, attention: distas, standardise: true, feature_dropout: 0.5}
train: {epochs: 8, subsets: 5, decay: 1}

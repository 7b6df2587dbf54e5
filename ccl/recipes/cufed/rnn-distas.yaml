# The paper's RNN-DistAS on CUFED. Its settings are the defaults.
task: albums
model: {encoder: rnn, attention: distas}

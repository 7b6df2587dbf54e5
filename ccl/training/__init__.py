"""The loop, the DeepSpeed engine, checkpoints and logs. `job.train` puts them together for images."""

"""The `pretrain` stage. Start reading at `stage.run_pretraining`."""

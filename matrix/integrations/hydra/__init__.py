"""The launcher behind `hydra/launcher=matrix`. Only its options are public."""
